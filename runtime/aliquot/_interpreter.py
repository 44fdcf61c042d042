"""How aliquot starts one of its own modules in a new interpreter."""

import os
import signal
import sys

_PACKAGE_ROOT = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


def command_for(module: str, label: str) -> list[str]:
    """The command that calls `module.main()`. `label` is there for those who read `ps`.

    The current folder is left off the path, so that a program's modules cannot stand in for ours.
    """
    path = "sys.path[:] = [*filter(None, sys.path), sys.argv[1]]"
    warnings = f"from {__name__} import outlive_warning_signals; outlive_warning_signals()"
    return [
        sys.executable,
        "-c",
        f"import sys; {path}; {warnings}; from {module} import main; main()",
        _PACKAGE_ROOT,
        label,
    ]


def outlive_warning_signals() -> None:
    """Slurm warns all of a job's processes of its time limit, and the job needs ours to save its state."""
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)  # The programs that we start would inherit SIG_IGN.
