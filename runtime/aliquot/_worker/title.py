"""The worker's name in `ps`, `top` and `nvidia-smi`: a prefix, and what it is running."""

from aliquot._core import Board

_ARG_START = 45  # Among the fields of /proc/self/stat that follow the command's name.


def show(board: Board, prefix: str, idle: str) -> None:
    """Write the title over the process's command line, and have the board keep it up to date."""
    with open("/proc/self/stat", "rb", buffering=0) as stat:
        fields = stat.read().rpartition(b")")[2].split()
    start, end = map(int, fields[_ARG_START : _ARG_START + 2])
    if end - start <= len(prefix) + 1:  # A sandbox may hide the addresses.
        return
    board.show_titles(start, end - start, prefix.encode())
    board.show_titles(start + len(prefix), end - start - len(prefix), idle.encode(errors="replace"))
