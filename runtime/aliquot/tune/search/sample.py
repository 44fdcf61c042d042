"""The values that a config can vary over."""

import math
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from aliquot._signature import signature_of
from aliquot.tune._common.checks import check_number

__all__ = [
    "choice",
    "grid_search",
    "lograndint",
    "loguniform",
    "qlograndint",
    "qloguniform",
    "qrandint",
    "qrandn",
    "quniform",
    "randint",
    "randn",
    "sample_from",
    "uniform",
]


class Domain:
    """A set of values to draw from."""

    def sample(self) -> Any:
        """Draw one value, to see what the domain gives."""
        return self._draw(random.Random())

    def _draw(self, rng: random.Random) -> Any:
        raise NotImplementedError


@dataclass(frozen=True)
class Categorical(Domain):
    """What `choice` gives."""

    categories: list[Any]

    def sample(self) -> Any:
        return self.categories[super().sample()]

    def _draw(self, rng: random.Random) -> int:
        """A position, which can be stored whatever the categories are."""
        return rng.randrange(len(self.categories))


@dataclass(frozen=True)
class Float(Domain):
    """What `uniform` and its relatives give."""

    lower: float
    upper: float
    log: bool = False
    q: float | None = None

    def __post_init__(self) -> None:
        _check_range(self.lower, self.upper, self.log, self.q)

    def _draw(self, rng: random.Random) -> float:
        if self.log:
            return self._snap(math.exp(rng.uniform(math.log(self.lower), math.log(self.upper))))
        return self._snap(rng.uniform(self.lower, self.upper))

    def _snap(self, value: float) -> float:
        if self.q is None:
            return float(min(max(value, self.lower), self.upper))
        first, last = _multiples_within(self.lower, self.upper, self.q)
        return _times(min(max(round(value / self.q), first), last), self.q)


@dataclass(frozen=True)
class Integer(Domain):
    """What `randint` and its relatives give."""

    lower: int
    upper: int  # Included.
    log: bool = False
    q: int = 1

    def __post_init__(self) -> None:
        _check_range(self.lower, self.upper, self.log, self.q)

    def _draw(self, rng: random.Random) -> int:
        if self.log:
            return self._snap(
                math.floor(math.exp(rng.uniform(math.log(self.lower), math.log(self.upper + 1))))
            )
        return rng.randint(*_multiples_within(self.lower, self.upper, self.q)) * self.q

    def _snap(self, value: int) -> int:
        first, last = _multiples_within(self.lower, self.upper, self.q)
        return min(max((value + self.q // 2) // self.q, first), last) * self.q


@dataclass(frozen=True)
class Normal(Domain):
    """What `randn` and `qrandn` give."""

    mean: float
    sd: float
    q: float | None = None

    def __post_init__(self) -> None:
        check_number("mean", self.mean)
        check_number("sd", self.sd, 0)
        _check_step(self.q)

    def _draw(self, rng: random.Random) -> float:
        value = rng.gauss(self.mean, self.sd)
        return value if self.q is None else _times(round(value / self.q), self.q)


@dataclass(frozen=True)
class Function(Domain):
    """What `sample_from` gives."""

    func: Callable[..., Any]

    def sample(self) -> Any:
        return _sampled(self._call({}))

    def _call(self, config: Any) -> Any:
        try:
            first = next(iter(signature_of(self.func).parameters.values()), None)
        except ValueError:  # Built-ins such as random.random may have no signature.
            first = None
        return self.func(config) if first and first.kind < first.KEYWORD_ONLY else self.func()


def _sampled(value: Any) -> Any:
    if type(value) is dict:
        return {key: _sampled(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_sampled, value))
    return value.sample() if isinstance(value, Domain) else value


def _times(count: int, q: float) -> float:
    return float(count * Decimal(str(q)))  # So that 3 times 0.1 is 0.3.


def _multiples_within(lower: float, upper: float, q: float) -> tuple[int, int]:
    step = Decimal(str(q))
    return math.ceil(Decimal(str(lower)) / step), math.floor(Decimal(str(upper)) / step)


def _check_step(q: float | None) -> None:
    if q is not None:
        check_number("q", q)
        if q <= 0:
            raise ValueError(f"q is the step between values, so it must be above 0, not {q!r}.")


def _check_range(lower: float, upper: float, log: bool, q: float | None) -> None:
    check_number("lower", lower)
    check_number("upper", upper)
    _check_step(q)
    if lower > upper:
        raise ValueError(f"No value lies from {lower} up to {upper}. Give the lower bound first.")
    if log and lower <= 0:
        raise ValueError(f"A logarithmic range must start above 0, not at {lower}.")
    if q is not None and (ends := _multiples_within(lower, upper, q))[0] > ends[1]:
        raise ValueError(f"No multiple of q={q} lies from {lower} to {upper}. Give a smaller q.")


def _whole(name: str, value: Any) -> int:
    check_number(name, value)
    if value != int(value):
        raise ValueError(f"{name} must be a whole number, not {value!r}. For fractions, use tune.quniform.")
    return int(value)


def _below(lower: int, upper: int, log: bool) -> Integer:
    if _whole("lower", lower) >= _whole("upper", upper):
        raise ValueError(f"No integer is at least {lower} and below {upper}. The upper bound is left out.")
    return Integer(int(lower), int(upper) - 1, log)


def _listed(owner: str, values: Any) -> list[Any]:
    if isinstance(values, str | bytes) or not isinstance(values, Iterable):
        raise TypeError(f"{owner} takes a list of values, not {values!r}.")
    # A set's order differs from one process to the next, and a restored sweep relies on positions.
    listed = sorted(values, key=repr) if isinstance(values, set | frozenset) else list(values)
    if not listed:
        raise ValueError(f"{owner} was given no values. Give it at least one.")
    return listed


def grid_search(values: Iterable[Any]) -> dict[str, list[Any]]:
    """Try every value, in every combination with the other grids."""
    return {"grid_search": _listed("grid_search", values)}


def choice(categories: Iterable[Any]) -> Categorical:
    """Draw one of these, each as likely as another."""
    return Categorical(_listed("choice", categories))


def sample_from(func: Callable[..., Any]) -> Function:
    """Call `func`, with the rest of the config if it takes an argument: `lambda config: 2 * config["a"]`."""
    if not callable(func):
        raise TypeError(f"sample_from takes a function, not {func!r}.")
    return Function(func)


def uniform(lower: float, upper: float) -> Float:
    """Draw a float between the bounds."""
    return Float(lower, upper)


def quniform(lower: float, upper: float, q: float) -> Float:
    """Draw a float between the bounds, rounded to a multiple of `q`."""
    return Float(lower, upper, q=q)


def loguniform(lower: float, upper: float) -> Float:
    """Draw a float between the bounds, each order of magnitude as likely as another."""
    return Float(lower, upper, log=True)


def qloguniform(lower: float, upper: float, q: float) -> Float:
    """Like `loguniform`, rounded to a multiple of `q`."""
    return Float(lower, upper, log=True, q=q)


def randint(lower: int, upper: int) -> Integer:
    """Draw an integer from `lower` up to, but not including, `upper`."""
    return _below(lower, upper, log=False)


def qrandint(lower: int, upper: int, q: int = 1) -> Integer:
    """Draw a multiple of `q` from `lower` up to and including `upper`."""
    return Integer(_whole("lower", lower), _whole("upper", upper), q=_whole("q", q))


def lograndint(lower: int, upper: int) -> Integer:
    """Like `randint`, each order of magnitude as likely as another."""
    return _below(lower, upper, log=True)


def qlograndint(lower: int, upper: int, q: int) -> Integer:
    """Like `qrandint`, each order of magnitude as likely as another."""
    return Integer(_whole("lower", lower), _whole("upper", upper), log=True, q=_whole("q", q))


def randn(mean: float = 0.0, sd: float = 1.0) -> Normal:
    """Draw from a normal distribution."""
    return Normal(mean, sd)


def qrandn(mean: float, sd: float, q: float) -> Normal:
    """Like `randn`, rounded to a multiple of `q`."""
    return Normal(mean, sd, q)
