"""Checks the bundles that a placement group is made with, or gains."""

from collections.abc import Mapping, Sequence
from functools import cache

from aliquot._client.queries import ask
from aliquot._core import MAX_BUNDLES
from aliquot._gpu_memory import OPTION, bundle_units
from aliquot._labels import validate_selector
from aliquot._wire import queries
from aliquot._wire.specs import Amounts, Selector

Bundle = Mapping[str, float | str]


def check_bundles(bundles: Sequence[Bundle]) -> tuple[Amounts, ...]:
    if not isinstance(bundles, list | tuple) or not bundles:
        raise ValueError(
            f"bundles must be a list with at least one, such as [{{'GPU': 1}}], not {bundles!r}."
        )
    if len(bundles) > MAX_BUNDLES:
        raise ValueError(
            f"A group holds at most {MAX_BUNDLES:,} bundles, not {len(bundles):,}. Make several."
        )
    amounts: list[Amounts] = []
    is_custom = cache(nodes_have_a_custom_gpu_memory)
    for index, bundle in enumerate(bundles):
        if index and bundle is bundles[index - 1]:  # As in `[bundle] * count`.
            amounts.append(amounts[-1])
            continue
        _check_names(index, bundle)
        units = bundle_units(bundle, f"bundles[{index}]", OPTION in bundle and is_custom())
        if not units:
            raise ValueError(
                f"Bundle {index} is {dict(bundle)}, which reserves nothing. Give it an amount above 0."
            )
        amounts.append(tuple(sorted(units.items())))
    return tuple(amounts)


def check_selectors(selectors: Sequence[Mapping[str, str]] | None, count: int) -> tuple[Selector, ...]:
    if not selectors:
        return ()
    if not isinstance(selectors, list | tuple) or len(selectors) != count:
        raise ValueError(
            f"bundle_label_selector must be a list with a selector for each of the {count} bundles."
        )
    return tuple(tuple(sorted(validate_selector(selector).items())) for selector in selectors)


def _check_names(index: int, bundle: Bundle) -> None:
    if not isinstance(bundle, Mapping) or not all(isinstance(name, str) and name for name in bundle):
        raise ValueError(f"Bundle {index} must be a dict such as {{'CPU': 1, 'GPU': 0.5}}, not {bundle!r}.")
    if "bundle" in bundle:
        raise ValueError(
            f"Bundle {index} asks for 'bundle', the name under which groups are listed. Rename it."
        )


def nodes_have_a_custom_gpu_memory() -> bool:
    return any(OPTION in node["total"] for node in ask(queries.Nodes()))
