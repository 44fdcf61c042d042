"""The handlers that change the controller's state, and the scheduler."""
