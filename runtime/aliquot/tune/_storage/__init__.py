"""A sweep's folder, and the state that its records add up to."""
