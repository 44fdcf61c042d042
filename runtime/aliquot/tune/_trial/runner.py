"""The actor in which trials run."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Callable, Mapping
from queue import SimpleQueue
from types import GeneratorType
from typing import TYPE_CHECKING, Any

from aliquot.tune._checkpoint import Checkpoint
from aliquot.tune._common.data import as_data
from aliquot.tune._trial.session import DEFAULT_METRIC, Reply, Report, Session, report

if TYPE_CHECKING:
    from aliquot.tune._trial.trainable import Trainable


class TrialRunner:
    """`run` and `close` take the main thread, the only one on which user code can set a signal handler.

    The driver sends `begin` and `reply` to a concurrency group, which has a second thread.
    """

    def __init__(self) -> None:
        self._begun: SimpleQueue[Session] = SimpleQueue()
        self._instance: Trainable | None = None

    def begin(self, facts: dict[str, Any]) -> Report | None:
        """Return the trial's first report, or None if it ends without one."""
        self._session = Session(facts)
        self._begun.put(self._session)
        return self._session.next_report()

    def reply(self, reply: Reply) -> Report | None:
        """Answer the last report, and return the next."""
        self._session.reply(reply)
        while (report := self._session.next_report()) and reply == "stop":
            self._session.reply(reply)  # A signal handler's, which came before it could learn of the stop.
        return report

    def run(self, trainable: tuple[Any, Mapping[str, Any] | None], config: dict[str, Any]) -> bool:
        """Run the trial to its end. Return whether `close` has anything to do."""
        (function, setup_arguments), session = trainable, self._begun.get()
        session.enter()
        try:
            _enter_folder(session.facts["folder"])
            if isinstance(function, type):
                self._run_class(session, function, setup_arguments, config)
            else:
                _run_function(session, function, config)
        except SystemExit as exit:
            if exit.code:
                raise RuntimeError(f"The trial called sys.exit({exit.code!r}).") from None
        except Exception:
            raise
        except BaseException as error:  # Raised as it is, this would be taken for the driver's own.
            raise RuntimeError(f"The trial raised {error!r}.").with_traceback(error.__traceback__) from None
        finally:
            session.end()
            _flush()
        return self._instance is not None or atexit._ncallbacks() > 0

    def close(self) -> None:
        """Do what Python does on exit, since the process is about to be killed with all that it started."""
        try:
            self._discard_instance()
        finally:
            atexit._run_exitfuncs()
            _flush()

    def _run_class(
        self,
        session: Session,
        cls: type[Trainable],
        setup_arguments: Mapping[str, Any] | None,
        config: dict[str, Any],
    ) -> None:
        import tempfile

        from aliquot.tune._trial.trainable import Saved, overrides, with_setup_arguments

        if not (self._instance and self._instance.reset(config)):
            self._discard_instance()
            self._instance = with_setup_arguments(cls, setup_arguments)(config)
        instance = self._instance
        if path := session.facts["checkpoint"]:
            instance.restore(Saved(Checkpoint(path), session.facts["counters"]))
        reply: Reply = "go on"
        while reply != "stop":
            if reply == "save":
                with tempfile.TemporaryDirectory() as folder:
                    reply = session.send({}, instance.save(folder).checkpoint)
            else:
                reply = session.send(instance.train(), None)
        if not overrides(cls, "reset_config"):
            self._discard_instance()  # While the working directory and the context are still its trial's.

    def _discard_instance(self) -> None:
        instance, self._instance = self._instance, None
        if instance is not None:
            instance.stop()


def _enter_folder(folder: str) -> None:
    if os.environ.get("RAY_CHDIR_TO_TRIAL_DIR") != "0" and os.path.isdir(folder):
        sys.path[:] = map(os.path.abspath, sys.path)
        os.chdir(folder)


def _run_function(session: Session, function: Callable[[Any], Any], config: dict[str, Any]) -> None:
    session.takes_reports = True
    outcome = function(config)
    if not isinstance(outcome, GeneratorType):
        return _report(outcome)
    try:
        for item in outcome:
            _report(item)
    finally:
        outcome.close()


def _report(outcome: Any) -> None:
    if isinstance(outcome, Mapping):
        report(outcome)
    elif isinstance(as_data(outcome), int | float):
        report({DEFAULT_METRIC: outcome})
    elif outcome is not None:
        raise TypeError(f"A trial may return or yield a dict of metrics or a number, not {type(outcome)}.")


def _flush() -> None:
    sys.stdout.flush()
    sys.stderr.flush()
