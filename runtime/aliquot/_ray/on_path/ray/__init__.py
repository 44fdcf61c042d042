"""aliquot under Ray's name. Only `aliquot run` and `aliquot alias install` put this package on the path."""

import sys as _sys

try:
    from aliquot._ray.finder import install as _install
except ModuleNotFoundError as _error:
    if _error.name != "aliquot":
        raise
    raise ModuleNotFoundError(
        f"`ray` stands for aliquot here, but {_sys.executable} does not have aliquot. Install it in that "
        f"environment too; with uv, write `uv run --with aliquot`."
    ) from None

__version__ = "2.61.0"  # The release whose API aliquot follows; the .dist-info beside this says the same.

_install(globals())
