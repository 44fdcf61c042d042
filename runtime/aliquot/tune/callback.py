"""Code that runs in the driver at each event of a sweep."""

from typing import Any

from aliquot.tune._checkpoint import Checkpoint
from aliquot.tune.experiment import Trial

__all__ = ["Callback"]


class Callback:
    """Subclass this, override the hooks that you need, and pass an instance in `RunConfig(callbacks=[...])`.

    Hooks are called with keyword arguments. `iteration` counts the steps of the driver's loop, and `trials`
    lists those that have started. An exception in a hook ends the sweep, which can then be restored.
    """

    def setup(
        self,
        stop: Any = None,
        num_samples: int | None = None,
        total_num_samples: int | None = None,
        **info: Any,
    ) -> None:
        """The sweep begins. `total_num_samples` is its number of trials, or None if that is not known."""

    def on_step_begin(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        """The driver is about to wait for an event, for half a second at most."""

    def on_step_end(self, iteration: int, trials: list[Trial], **info: Any) -> None:
        """The driver has handled an event, or none came."""

    def on_trial_start(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """A trial starts, for the first time or after a failure, pause or interruption."""

    def on_trial_restore(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """The trial that has just started goes on from a checkpoint."""

    def on_trial_result(
        self, iteration: int, trials: list[Trial], trial: Trial, result: dict[str, Any], **info: Any
    ) -> None:
        """A trial has reported. The result is stored afterwards, with any metrics that you add to it.

        Set `result["should_checkpoint"] = True` to have a `Trainable` saved now.
        """

    def on_trial_save(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """A trial's checkpoint has been stored."""

    def on_checkpoint(
        self, iteration: int, trials: list[Trial], trial: Trial, checkpoint: Checkpoint, **info: Any
    ) -> None:
        """Like `on_trial_save`, with the checkpoint."""

    def on_trial_complete(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """A trial has returned or been stopped."""

    def on_trial_recover(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """A trial has failed, and will be retried."""

    def on_trial_error(self, iteration: int, trials: list[Trial], trial: Trial, **info: Any) -> None:
        """A trial has failed for good."""

    def on_experiment_end(self, trials: list[Trial], **info: Any) -> None:
        """The sweep has ended, or was interrupted."""

    def get_state(self) -> Any:
        """What `set_state` should get if the sweep is restored, or None. It is pickled once a second."""
        return None

    def set_state(self, state: Any) -> None:
        """Take back what `get_state` gave. A restored sweep calls this after `setup`."""
