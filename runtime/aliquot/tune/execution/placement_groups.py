"""What each trial reserves."""

from collections import Counter
from collections.abc import Mapping, Sequence

from aliquot.tune._common.checks import check_instance, check_number

__all__ = ["PlacementGroupFactory"]

_STRATEGIES = ("PACK", "SPREAD", "STRICT_PACK", "STRICT_SPREAD")
_SPELLING = {"cpu": "CPU", "gpu": "GPU"}


class PlacementGroupFactory:
    """The bundles of each trial's placement group.

    The trial's function holds the first bundle, which may be empty. The others are for the tasks and
    actors that it starts: `PlacementGroupFactory([{"CPU": 1}, {"GPU": 0.5}, {"GPU": 0.5}])`.
    """

    def __init__(self, bundles: Sequence[Mapping[str, float]], strategy: str = "PACK") -> None:
        if not isinstance(bundles, list | tuple) or not all(isinstance(each, Mapping) for each in bundles):
            raise TypeError(f"bundles must be a list of dicts, such as [{{'CPU': 1}}], not {bundles!r}.")
        if strategy not in _STRATEGIES:
            raise ValueError(f"strategy must be one of {', '.join(_STRATEGIES)}, not {strategy!r}.")
        self.bundles = [_checked(bundle) for bundle in bundles]
        self.strategy = strategy
        if not any(self.bundles) or not all(self.bundles[1:]):
            raise ValueError(
                f"A trial must reserve something in every bundle but the first, and {bundles!r} does not. "
                "Ask for a little, such as {'CPU': 0.1}."
            )

    @property
    def required_resources(self) -> dict[str, float]:
        """The sum of the bundles."""
        total: Counter[str] = Counter()
        for bundle in self.bundles:
            total.update(bundle)
        return {name: round(amount, 4) for name, amount in total.items()}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PlacementGroupFactory) and vars(other) == vars(self)

    def __hash__(self) -> int:
        return hash((*(frozenset(bundle.items()) for bundle in self.bundles), self.strategy))

    def __repr__(self) -> str:
        return f"PlacementGroupFactory({self.bundles}, strategy={self.strategy!r})"


def _checked(bundle: Mapping[str, float]) -> dict[str, float]:
    amounts = {}
    for name, amount in bundle.items():
        check_instance("A resource's name", name, str, "a string")
        check_number(f"The amount of {name}", amount, 0)
        if (spelt := _SPELLING.get(name, name)) in amounts:
            raise ValueError(f"{dict(bundle)} names {spelt} twice. Keep one.")
        amounts[spelt] = amount
    return {name: amount for name, amount in amounts.items() if amount}
