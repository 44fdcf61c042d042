"""aliquot under Ray's name. Only a program started with `aliquot run` finds this package."""

from aliquot._ray.finder import install as _install

__version__ = "2.61.0"  # The release whose API aliquot follows; the .dist-info beside this says the same.

_install(globals())
