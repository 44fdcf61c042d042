"""Checks and conversions that every part of a sweep uses."""
