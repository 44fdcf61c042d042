"""Tell a sweep's callbacks what happens, and keep their state for a restored sweep."""

import time
from collections.abc import Sequence
from typing import Any

from aliquot.tune._storage import settings
from aliquot.tune._storage.history import History
from aliquot.tune.callback import Callback

_SECONDS_BETWEEN_SAVES = 1.0  # A state that grows with each result must not be pickled for each.


class Callbacks:
    def __init__(self, callbacks: Sequence[Callback], history: History) -> None:
        self._callbacks, self._history = callbacks, history
        self._iteration = 0
        self._saved_at = time.monotonic()

    def __bool__(self) -> bool:
        return bool(self._callbacks)

    def open(self, **about_sweep: Any) -> None:
        states = settings.load_callback_states(self._history) if self else {}
        for key, callback in self._keyed().items():
            callback.setup(**about_sweep)
            if key in states:
                callback.set_state(states[key])

    def tell(self, hook: str, **details: Any) -> None:
        for callback in self._callbacks:
            getattr(callback, hook)(iteration=self._iteration, trials=self._history.trials, **details)

    def end_step(self) -> None:
        self.tell("on_step_end")
        self._iteration += 1
        if self and time.monotonic() - self._saved_at >= _SECONDS_BETWEEN_SAVES:
            self._save()

    def close(self) -> None:
        self._save()
        for callback in self._callbacks:
            callback.on_experiment_end(trials=self._history.trials)

    def _save(self) -> None:
        states = {
            key: state for key, each in self._keyed().items() if (state := each.get_state()) is not None
        }
        if states:
            settings.save_callback_states(self._history, states)
        self._saved_at = time.monotonic()

    def _keyed(self) -> dict[str, Callback]:
        """A resumed sweep may be given other callbacks, and none should get a stranger's state."""
        names = [type(callback).__qualname__ for callback in self._callbacks]
        return {f"{name} {names[:at].count(name)}": self._callbacks[at] for at, name in enumerate(names)}
