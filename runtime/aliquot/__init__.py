"""Remote functions and actors on an exact ledger of CPUs and GPU shares."""
