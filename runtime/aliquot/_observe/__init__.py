"""Puts together what the controller, the agents and the callers know, for those who watch."""
