"""The trials that are still to run, in order: retried, restored and paused ones, then new ones."""

import os
import re
from collections import deque
from collections.abc import Callable, Iterator

from aliquot.tune._config import TuneConfig
from aliquot.tune._running.slot import check_fit
from aliquot.tune._running.spec import TrainableSpec
from aliquot.tune._storage.history import History, folder_name
from aliquot.tune.execution.placement_groups import PlacementGroupFactory
from aliquot.tune.experiment import Trial
from aliquot.tune.search._searcher import Search


class TrialQueue:
    def __init__(
        self, trainable: TrainableSpec, config: TuneConfig, history: History, search: Search
    ) -> None:
        self._trainable, self._config, self._search = trainable, config, search
        self._sweep_id, self._folder = history.id, history.path.parent
        self._paths = {trial.path for trial in history.trials}
        self._fitting: set[PlacementGroupFactory] = set()
        self._new = self._new_trials()
        self.ahead: deque[Trial] = deque()  # Of those that the search has yet to give.
        self.saves_on_demand = trainable.can_save
        self.runs_class = trainable.is_class

    def pop(self, may_start: Callable[[Trial], bool]) -> Trial | None:
        if (trial := next(filter(may_start, self.ahead), None)) is None:
            return next(self._new, None)
        self.ahead.remove(trial)
        return trial

    def draw_all(self) -> list[Trial]:
        self.ahead.extend(self._new)
        return list(self.ahead)

    def check_ahead(self) -> None:
        """Refuse now each trial that can be known not to fit."""
        if not self._trainable.resources_vary:
            self._checked(self._trainable.resources_for({}))
        elif self._search.total is not None and not self._search.learns:
            for trial in self.draw_all():
                self.resources_of(trial)

    def resources_of(self, trial: Trial) -> PlacementGroupFactory:
        return self._checked(self._trainable.resources_for(trial.config))

    def _checked(self, resources: PlacementGroupFactory) -> PlacementGroupFactory:
        if resources not in self._fitting and not self._config.wait_for_nodes:
            check_fit(resources)
            self._fitting.add(resources)
        return resources

    def _new_trials(self) -> Iterator[Trial]:
        name_of, folder_of = self._config.trial_name_creator, self._config.trial_dirname_creator
        for index, variant in self._search:
            trial = Trial(index, f"{self._sweep_id}_{index:05d}", variant.config, variant.draws)
            trial.trainable_name = self._trainable.name
            usual = f"{safe_name(trial.trainable_name)}_{trial.trial_id}"
            trial.trial_name = str(name_of(trial)) if name_of else usual
            trial.path = self._claim_folder(folder_of(trial) if folder_of else usual)
            yield trial

    def _claim_folder(self, name: str) -> str:
        path = os.path.join(self._folder, folder_name(name))
        if path in self._paths or (os.path.isdir(path) and os.listdir(path)):
            raise ValueError(
                f"trial_dirname_creator gave {name!r}, which another trial has. Put trial.trial_id in it."
            )
        self._paths.add(path)
        return path


def safe_name(name: str) -> str:
    return re.sub(r"[^\w.-]", "_", name)[:60]
