"""What the benchmark commands share: running workloads in turns, and reporting on them."""
