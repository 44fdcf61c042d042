"""`tune.run`: a whole sweep in one call."""

import dataclasses
from collections.abc import Callable
from typing import Any

from aliquot._spelling import hint
from aliquot.tune._common.checks import refuse
from aliquot.tune._config import CheckpointConfig, FailureConfig, RunConfig, TuneConfig
from aliquot.tune._running.spec import Resources, with_resources
from aliquot.tune.analysis import ExperimentAnalysis
from aliquot.tune.error import TuneError
from aliquot.tune.tuner import Tuner, _Resumption

_ABSENT = {
    *("checkpoint_score_attr", "export_formats", "keep_checkpoints_num", "local_dir", "log_to_file"),
    *("restore", "resume_config", "storage_filesystem", "sync_config"),
}
_RESUME = {  # Whether failed trials run again, and whether from the start.
    True: (False, False),
    "AUTO": (False, False),
    "AUTO+ERRORED": (True, False),
    "AUTO+RESTART_ERRORED": (True, True),
}


def run(
    run_or_experiment: Callable[..., Any],
    *,
    config: dict[str, Any] | None = None,
    resources_per_trial: Resources | None = None,
    resume: bool | str | None = None,
    raise_on_failed_trial: bool = True,
    checkpoint_freq: int = 0,
    checkpoint_at_end: bool = False,
    **options: Any,
) -> ExperimentAnalysis:
    """Run a sweep: `tune.run(train, config=space, num_samples=8, metric="loss", mode="min")`.

    Args:
        run_or_experiment: A function of one config, which calls `tune.report`, or a `Trainable`.
        config: The search space.
        resources_per_trial: A dict such as `{"cpu": 2, "gpu": 0.5}`, or a `PlacementGroupFactory`.
        resume: True goes on with the sweep called `name`; "AUTO" does if there is one. "AUTO+ERRORED" and
            "AUTO+RESTART_ERRORED" also run its failed trials again.
        raise_on_failed_trial: Whether to raise `TuneError` at the end if any trial failed.
        checkpoint_freq: The same as `CheckpointConfig(checkpoint_frequency=...)`.
        checkpoint_at_end: The same as `CheckpointConfig(checkpoint_at_end=...)`.
        options: Any field of `TuneConfig`, `RunConfig` or `FailureConfig`, such as `num_samples`,
            `metric`, `mode`, `scheduler`, `stop`, `name`, `storage_path` or `max_failures`.

    Raises:
        TuneError: A trial failed, or there is no sweep to resume.
    """
    trainable = run_or_experiment
    if resources_per_trial is not None:
        trainable = with_resources(trainable, resources_per_trial)
    tune_config, run_config = _configs_from(options)
    keep = run_config.checkpoint_config or CheckpointConfig()
    run_config.checkpoint_config = dataclasses.replace(
        keep,
        checkpoint_frequency=checkpoint_freq or keep.checkpoint_frequency,
        checkpoint_at_end=bool(checkpoint_at_end or keep.checkpoint_at_end),
    )
    tuner = Tuner(trainable, param_space=config, tune_config=tune_config, run_config=run_config)
    if resume:
        tuner._resumption = _resumption(tuner, resume)
    analysis = ExperimentAnalysis(tuner.fit()._history)
    failed = [trial for trial in analysis.trials if trial.error is not None]
    if failed and raise_on_failed_trial:
        raise TuneError(
            f"{len(failed)} of {len(analysis.trials)} trials failed, {failed[0]} first. Every result is in "
            f"{analysis.experiment_path}; raise_on_failed_trial=False returns them."
        ) from failed[0].error
    return analysis


def _configs_from(options: dict[str, Any]) -> tuple[TuneConfig, RunConfig]:
    fields = {
        kind: {f.name for f in dataclasses.fields(kind)} for kind in (TuneConfig, RunConfig, FailureConfig)
    }
    fields[RunConfig].remove("failure_config")
    known = {"config", "resources_per_trial", "resume", "raise_on_failed_trial"}.union(*fields.values())
    for name in options.keys() - known - _ABSENT:
        raise TypeError(f"{name!r} is not an option of tune.run. {hint(name, known)}")
    refuse("tune.run", **{name: options[name] for name in options.keys() & _ABSENT})
    given = {kind: {name: options[name] for name in options.keys() & names} for kind, names in fields.items()}
    failures = FailureConfig(**given[FailureConfig])
    return TuneConfig(**given[TuneConfig]), RunConfig(**given[RunConfig], failure_config=failures)


def _resumption(tuner: Tuner, resume: bool | str) -> _Resumption | None:
    if resume not in _RESUME:
        raise ValueError(f"resume must be False or one of {list(_RESUME)}, not {resume!r}.")
    if tuner._run_config.name is None:
        raise ValueError("resume needs name=, to know which sweep to go on with.")
    path = tuner._new_path()
    if Tuner.can_restore(path):
        return _Resumption(path, True, *_RESUME[resume])
    if resume is True:
        raise TuneError(f"There is no sweep to resume in {path.parent}. resume='AUTO' starts one if need be.")
    return None
