"""A joblib back end, through which scikit-learn's `n_jobs` runs on the cluster. Needs joblib 1.4 or later."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

from joblib.parallel import AutoBatchingMixin, ParallelBackendBase, register_parallel_backend

import aliquot
from aliquot.util.executor import Executor

__all__ = ["register", "register_ray"]


def register() -> None:
    """Make `joblib.parallel_config(backend="aliquot")` work. Its other keywords are options of each task."""
    register_parallel_backend("aliquot", _Backend)


def register_ray() -> None:
    """As `register`, under the name "ray"."""
    register_parallel_backend("ray", _Backend)


class _Backend(AutoBatchingMixin, ParallelBackendBase):
    default_n_jobs = -1
    supports_retrieve_callback = True

    def __init__(
        self,
        nesting_level: int | None = None,
        inner_max_num_threads: int | None = None,
        ray_remote_args: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(nesting_level=nesting_level, inner_max_num_threads=inner_max_num_threads)
        self._options = {**(ray_remote_args or {}), **options}
        self._executor = Executor(**self._options)  # Refuses a wrong option here, where it was written.

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs is 0, so nothing would run. Give a count, or -1 for every CPU.")
        if n_jobs is not None and n_jobs > 0:
            return n_jobs
        return max(1, int(aliquot.cluster_resources().get("CPU", 1)) + 1 + (n_jobs or -1))

    def configure(self, n_jobs: int | None = 1, parallel: Any = None, **for_local_pools: Any) -> int:
        self.parallel = parallel
        self._n_jobs = self.effective_n_jobs(n_jobs)
        self._executor = Executor(self._n_jobs, **self._options)
        return max(self._n_jobs, 2)  # Told 1, joblib would run the calls here, without their resources.

    def submit(self, func: Callable[[], Any], callback: Callable[[Any], object] | None = None) -> Future[Any]:
        future = self._executor.submit(func)
        if callback is not None:
            future.add_done_callback(callback)
        return future

    apply_async = submit  # Its name before joblib 1.5.

    def retrieve_result_callback(self, future: Future[Any]) -> Any:
        return future.result()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)
        if ensure_ready:
            self.configure(self._n_jobs, self.parallel)

    def terminate(self) -> None:
        self._executor.shutdown(wait=False)
        self.reset_batch_stats()
