"""Remote functions and actors on an exact ledger of CPUs and GPU shares."""

__version__ = "0.1.0"
