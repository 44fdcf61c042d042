"""A compiled graph and its results, as a program holds them."""

from __future__ import annotations

from collections.abc import Callable, Generator
from typing import Any, NoReturn

from aliquot._api.objects import get
from aliquot._core import ObjectRef
from aliquot.exceptions import (
    GetTimeoutError,
    RayCgraphCapacityExceeded,
    RayChannelError,
    RayChannelTimeoutError,
)


class CompiledDAGRef:
    """An output of one run of a compiled graph. Pass it to `get`, call its `get`, or await it."""

    def __init__(self, result: ObjectRef[Any]) -> None:
        self._aliquot_result = result

    def get(self, timeout: float | None = None) -> Any:
        """Return the value, or raise the error of the call that failed.

        Raises:
            RayChannelTimeoutError: It was not ready within `timeout` seconds. None and -1 are no limit.
        """
        try:
            return get(self._aliquot_result, timeout=None if timeout == -1 else timeout)
        except GetTimeoutError as error:
            if self._aliquot_result._failed:
                raise
            raise RayChannelTimeoutError(str(error)) from None

    def __await__(self) -> Generator[Any, None, Any]:
        return self._aliquot_result.__await__()

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "A compiled graph's result can be passed only to a graph's execute(). Get its value first."
        )


class CompiledDAG:
    """What `experimental_compile` returns. Its actors go on serving other calls too."""

    def __init__(
        self,
        run: Callable[[tuple[Any, ...], dict[str, Any]], Any],
        kill_actors: Callable[[], None],
        is_async: bool,
        most_in_flight: int | None,
    ) -> None:
        self._run: Callable[[tuple[Any, ...], dict[str, Any]], Any] | None = run
        self._kill_actors: Callable[[], None] | None = kill_actors
        self._is_async, self._most_in_flight = is_async, most_in_flight
        self._in_flight: list[list[ObjectRef[Any]]] = []

    @property
    def is_teardown(self) -> bool:
        """Whether `teardown` was called."""
        return self._run is None

    def execute(self, /, *args: Any, **kwargs: Any) -> Any:
        """Start a run, and return a `CompiledDAGRef`; for a `MultiOutputNode`, a list of them.

        Raises:
            ValueError: The arguments are not those that the graph uses.
            RayCgraphCapacityExceeded: `_max_inflight_executions` runs are unfinished.
            RayChannelError: `teardown` was called.
        """
        if self._is_async:
            raise ValueError("This graph was compiled with enable_asyncio=True. Use execute_async().")
        return self._start(args, kwargs)

    async def execute_async(self, /, *args: Any, **kwargs: Any) -> Any:
        """As `execute`, for a graph compiled with `enable_asyncio=True`. Await its result for the value."""
        if not self._is_async:
            raise ValueError(
                "execute_async() needs experimental_compile(enable_asyncio=True). Use execute()."
            )
        return self._start(args, kwargs)

    def teardown(self, kill_actors: bool = False) -> None:
        """Refuse further runs, and let go of the actors once the present ones end. Or kill them now."""
        if kill_actors and self._kill_actors is not None:
            self._kill_actors()
        self._run = self._kill_actors = None
        self._in_flight.clear()

    def __reduce__(self) -> NoReturn:
        raise TypeError("A compiled graph stays in its process. Pass its last node, and compile that.")

    def _start(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._run is None:
            raise RayChannelError("This graph was torn down. Compile it again.")
        if self._most_in_flight is not None:
            self._check_capacity(self._most_in_flight)
        outputs = self._run(args, kwargs)
        is_list = type(outputs) is list
        if self._most_in_flight is not None:
            self._in_flight.append(outputs if is_list else [outputs])
        return list(map(CompiledDAGRef, outputs)) if is_list else CompiledDAGRef(outputs)

    def _check_capacity(self, most: int) -> None:
        self._in_flight = [run for run in self._in_flight if not all(ref._done for ref in run)]
        if len(self._in_flight) >= most:
            raise RayCgraphCapacityExceeded(
                f"The graph already has {most} unfinished runs. "
                f"Wait for one, or raise _max_inflight_executions."
            )
