"""The functions that `aliquot` exports, and what they share."""
