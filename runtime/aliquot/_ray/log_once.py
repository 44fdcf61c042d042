"""Ray's switch for messages that a process should log only once."""

import time

_seen: dict[str, float] = {}  # When each key was last let through.
_disabled = False
_repeat_after = float("inf")


def log_once(key: str) -> bool:
    now = time.monotonic()
    if _disabled or (key in _seen and now - _seen[key] < _repeat_after):
        return False
    _seen[key] = now
    return True


def disable_log_once_globally() -> None:
    global _disabled
    _disabled = True


def enable_periodic_logging() -> None:
    global _repeat_after
    _repeat_after = 60.0


def reset_log_once(key: str | None = None) -> None:
    if key is None:
        _seen.clear()
    else:
        _seen.pop(key, None)
