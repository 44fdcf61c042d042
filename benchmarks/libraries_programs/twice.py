"""Times a program's work twice: from the moment when the program was launched, and then alone."""

import sys
import time
from collections.abc import Callable

CORES = int(sys.argv[1])


def time_twice(work: Callable[[], float]) -> None:
    """`work` returns the time at which it reached its goal."""
    began = float(sys.argv[2])
    with open(sys.argv[3], "w") as output:
        for _ in range(2):
            print(work() - began, file=output)
            began = time.time()
