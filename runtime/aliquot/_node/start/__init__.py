"""The two ways in which an agent process begins."""
