"""Loads the whole of the core API, which `aliquot` otherwise does on first use."""

import aliquot

for _name in aliquot.__all__:
    getattr(aliquot, _name)
