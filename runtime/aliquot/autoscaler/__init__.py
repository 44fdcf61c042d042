"""Grow and shrink a cluster to fit its work. The public names are in `aliquot.autoscaler.sdk`."""
