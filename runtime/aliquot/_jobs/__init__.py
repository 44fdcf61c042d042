"""Submitted jobs: the head starts a runner for each, and the runner runs it in a supervisor actor."""
