"""Tensors that go straight from actor to actor. The part that runs in actors is in `_worker/`."""
