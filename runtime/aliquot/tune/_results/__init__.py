"""Rank results, and put them into words and tables."""
