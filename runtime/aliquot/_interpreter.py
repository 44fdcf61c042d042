"""How aliquot starts one of its own modules in a new interpreter."""

import os
import sys

_PACKAGE_ROOT = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


def command_for(module: str, label: str) -> list[str]:
    """The command that calls `module.main()`. `label` is there for those who read `ps`.

    The current folder is left off the path, so that a program's modules cannot stand in for ours.
    """
    path = "sys.path[:] = [*filter(None, sys.path), sys.argv[1]]"
    return [
        sys.executable,
        "-c",
        f"import sys; {path}; from {module} import main; main()",
        _PACKAGE_ROOT,
        label,
    ]
