"""The agent of one machine: its devices, its memory and its worker processes."""
