"""Results whose right value is known, and the checks on them."""

import os
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

import aliquot

HANG_SECONDS = 120
LENGTHS = (5, 2_000, 10_000, 30_000, 250_000, 1_000_000)  # Of 8 bytes each: inline, and in the store.


def get(references: Any) -> Any:
    return aliquot.get(references, timeout=HANG_SECONDS)


def expect(got: object, wanted: object) -> None:
    if got != wanted:
        raise AssertionError(f"A wrong result: {got!r:.200} in place of {wanted!r:.200}")


def numbers_from(first: int, length: int) -> Any:
    """No two arrays are alike, nor any two pages of one, so that any mix-up in the store shows."""
    return np.arange(first, first + length, dtype=np.int64)


numbers_remotely = aliquot.remote(max_retries=-1)(lambda first, length: numbers_from(first, length))


@aliquot.remote(max_retries=-1)
def count_to(end: int) -> Iterator[int]:
    yield from range(end)


class Held(NamedTuple):
    """An array that came through the runtime."""

    array: Any
    first: int
    length: int

    def check(self) -> None:
        if not np.array_equal(self.array, numbers_from(self.first, self.length)):
            raise AssertionError(f"The {self.length} numbers from {self.first} are now {self.array}")


def receive(rng: random.Random, length: int = 0) -> Held:
    """Its reference is dropped, so only the array keeps its room in the store."""
    first, length = rng.getrandbits(60), length or rng.choice(LENGTHS)
    if rng.random() < 0.5:
        return Held(get(numbers_remotely.remote(first, length)), first, length)
    return Held(get(aliquot.put(numbers_from(first, length))), first, length)


def check_all(held: list[Held]) -> int:
    for each in held:
        each.check()
    return len(held)


def reuse_free_room(rng: random.Random) -> int:
    return check_all([receive(rng) for _ in range(12)])


def fork_checker(held: list[Held]) -> Callable[[], None]:
    """Fork a child that keeps `held`. The function returned has it check them, and waits for its end."""
    cue, give_cue = os.pipe()
    if not (child := os.fork()):
        status = 1
        try:
            os.close(give_cue)
            os.read(cue, 1)
            check_all(held)
            status = 0
        finally:
            os._exit(status)
    os.close(cue)

    def finish() -> None:
        os.write(give_cue, b"!")
        os.close(give_cue)
        if status := os.waitpid(child, 0)[1]:
            raise AssertionError(f"An array changed in a forked child, which ended with status {status}.")

    return finish
