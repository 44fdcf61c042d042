"""Answers and explanations, computed from the controller's state."""
