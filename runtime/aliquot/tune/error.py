"""The error of a sweep."""

__all__ = ["TuneError"]


class TuneError(Exception):
    """Trials failed, or a stored sweep cannot be read or continued."""
