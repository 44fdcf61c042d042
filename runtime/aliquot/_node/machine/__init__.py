"""What this machine has: its limits, its GPUs, and the system calls that reach them."""
