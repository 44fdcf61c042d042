"""The page that `aliquot dashboard` serves. It has no Python API."""
