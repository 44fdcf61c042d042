"""Run a sweep from the driver: place its trials, and act on what they report."""
