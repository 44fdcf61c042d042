"""Says what a request lacks at this moment, and who has it."""

from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from aliquot._control.state.records import Group, Node, Pool, Worker
from aliquot._control.state.state import State
from aliquot._control.views import holdings
from aliquot._control.work import devices
from aliquot._core import GPU_MEMORY, MODEL_PREFIX, WHOLE
from aliquot._wording import MOST_NAMED, amount, amounts, quantity, series


class Reason(NamedTuple):
    cause: str  # It follows a subject: "needs 1 GPU; ...".
    fix: str = ""
    lasting: bool = False  # The end of other work would not cure it.


class _Slice(NamedTuple):
    """What a node or a bundle has of one device."""

    place: int
    device: int
    owned: int
    free: int
    size: int


class PoolUsage:
    """One pool as it is now. Each method's `places` are the members that the request could ever use."""

    def __init__(self, state: State, pool: Pool, describe: Callable[[Worker | Group], str]) -> None:
        assert pool.number is not None
        self._ledger, self._number, self._describe = state.ledger, pool.number, describe
        self._group = pool.group
        self._holdings = list(holdings.holdings(state, pool))
        self._node_names = holdings.node_names(state)
        self.members = holdings.members(state, pool)
        self.totals = {member: self._ledger.total(self._number, member) for member in self.members}
        self.free = {member: self._ledger.free(self._number, member) for member in self.members}
        self.unit = "node" if pool.group is None else "bundle"
        self._cards = {node: devices.cards_of(node.spec) for node in set(self.members.values())}
        for place in self.members:
            slices = self._slices({}, [place])
            self.totals[place][GPU_MEMORY] = sum(each.owned * each.size for each in slices)
            self.free[place][GPU_MEMORY] = sum(each.free * each.size for each in slices)

    def no_such_gpu(self, needed: Mapping[str, int], places: Collection[int], purpose: str) -> Reason | None:
        """For a request that cares which card it gets: the reason, if no place has such cards at all."""
        if not _is_picky(needed) or not self._slices({}, places):
            return None
        if any(_suffice(needed, self._slices(needed, [place]), free=False) for place in places):
            return None
        need, slices = f"needs {_gpu_need(needed)}{purpose}", self._slices(needed, places)
        if GPU_MEMORY not in needed or not slices:
            return Reason(
                f"{need}, but no {self.unit} has that", "Ask for less, or add a node that has it.", True
            )
        if not (largest := max(each.owned * each.size for each in slices)):
            fix = "Give logical GPUs a size with init(gpu_memory=) or `aliquot start --gpu-memory`."
            return Reason(f"{need}, but the size of no GPU is known", fix, True)
        return Reason(
            f"{need}, but the most on one device is {quantity(GPU_MEMORY, largest)}",
            "The memory of different GPUs does not add up: ask for less, or add a node with a larger GPU.",
            True,
        )

    def shortage(
        self, needed: Mapping[str, int], places: Collection[int], purpose: str = ""
    ) -> Reason | None:
        """None if some place has it all free."""
        names = [name for name in needed if name != GPU_MEMORY]
        lacks = {place: [name for name in names if not self._has(place, name, needed)] for place in places}
        if not lacks or not all(lacks.values()):
            return None
        if _is_picky(needed) and all("GPU" in lacking for lacking in lacks.values()):
            return self._short_of_cards(needed, places, purpose)
        for name in sorted(names, key=lambda name: name != "GPU"):
            if all(name in lacking for lacking in lacks.values()):
                return self._short_everywhere(name, needed[name], places, purpose)
        nearest = min(lacks, key=lambda place: ("GPU" in lacks[place], len(lacks[place])))
        name = lacks[nearest][0]
        return Reason(
            f"needs {amounts(needed.items())}{purpose} on one {self.unit}; "
            f"{self._place(nearest)} comes nearest, "
            f"but has {amount(name, self.free[nearest].get(name, 0))} free"
            f"{self._credit(self._holders(name, [nearest]))}",
            self._fix(name, [nearest]),
        )

    def total_free(self, name: str, places: Collection[int]) -> int:
        return sum(self.free[place].get(name, 0) for place in places)

    def what_is_left(self, name: str, places: Collection[int]) -> str:
        free, total = self.total_free(name, places), sum(self.totals[place].get(name, 0) for place in places)
        holders = self._holders(name, places)
        if not free:
            return f"none is free{self._credit(holders, ', with all')}"
        return f"only {quantity(name, free)} of {quantity(name, total)} is free{self._credit(holders)}"

    def _has(self, place: int, name: str, needed: Mapping[str, int]) -> bool:
        if name != "GPU":
            return self.free[place].get(name, 0) >= needed[name]
        return _suffice(needed, self._slices(needed, [place]), free=True)

    def _slices(self, needed: Mapping[str, int], places: Collection[int]) -> list[_Slice]:
        """Of the healthy devices that are of the model that is needed, if one is."""
        found = []
        for place in places:
            cards = self._cards[self.members[place]]
            models = needed.keys() & {name for card in cards for name in card[1]}
            for device, owned, free in self._ledger.devices(self._number, place):
                size, names = cards[device][:2] if cards else (0, [])
                if owned and models.issubset(names):
                    found.append(_Slice(place, device, owned, free, size))
        return found

    def _short_of_cards(self, needed: Mapping[str, int], places: Collection[int], purpose: str) -> Reason:
        slices = [each for each in self._slices(needed, places) if _share_of(needed, each.size) <= each.owned]
        slices.sort(key=lambda each: -each.free * (each.size if GPU_MEMORY in needed else 1))
        wanted = {(self.members[each.place], each.device) for each in slices}
        holders = [h.holder for h in self._holdings if any((h.node, at) in wanted for at, _ in h.devices)]
        pieces = []
        for each in slices:
            where = self._gpu(self.members[each.place], each.device)
            where += "" if self._group is None else f" in bundle {each.place}"
            if GPU_MEMORY not in needed:
                pieces.append(f"{where} has {quantity('GPU', each.free)} free")
                continue
            pieces.append(f"{where} has {quantity(GPU_MEMORY, each.free * each.size)} free")
        within = "" if self._group is None else f" in the placement group {self._group.name}"
        return Reason(
            f"needs {_gpu_need(needed)}{purpose}{within}; {series(pieces) or 'no GPU would do'}"
            f"{self._credit(list(dict.fromkeys(holders)))}",
            self._fix("GPU", places),
        )

    def _short_everywhere(self, name: str, units: int, places: Collection[int], purpose: str) -> Reason:
        need = f"needs {amount(name, units)}{purpose}"
        if self._group is not None:
            which = self._place(*places) if len(places) == 1 else "a bundle"
            need += f" in {which} of the placement group {self._group.name}"
        free = self.total_free(name, places)
        if free < units:
            if self._group is not None:
                need += (", which is " if len(places) == 1 else ", and each is ") + (
                    "too full" if free else "full"
                )
            return Reason(f"{need}; {self.what_is_left(name, places)}", self._fix(name, places))
        pieces, holders = self._pieces(name, units, places)
        pieces.sort(key=lambda piece: -piece[0])
        listed = series([f"{quantity(name, part)} on {where}" for part, where in pieces])
        if name == "GPU" and pieces[0][0] < WHOLE:
            fix = f"Shares of different GPUs do not add up: ask for {quantity(name, pieces[0][0])}"
        else:
            fix = f"Parts of different {self.unit}s do not add up: ask for less"
        return Reason(
            f"{need}; {quantity(name, free)} is free, but as {listed}{self._credit(holders, ',')}",
            f"{fix}, or end one of the holders.",
        )

    def _pieces(
        self, name: str, units: int, places: Collection[int]
    ) -> tuple[list[tuple[int, str]], list[Worker | Group]]:
        """The free parts that are each too small, and those who hold the rest of them."""
        if name != "GPU" or (
            units > WHOLE and sum(self.free[place].get(name, 0) > 0 for place in places) > 1
        ):
            partial = [place for place in places if self.free[place].get(name)]
            pieces = [(self.free[place][name], self._place(place)) for place in partial]
            if name != "GPU" or all(part < units for part, _ in pieces):
                return pieces, self._holders(name, partial)
        pieces, partly_free = [], set()
        for place in places:
            node = self.members[place]
            for device, _, free in self._ledger.devices(self._number, place):
                if free:
                    where = self._gpu(node, device) + ("" if self._group is None else f" in bundle {place}")
                    pieces.append((free, where))
                    partly_free.add((node, device))
        holders = (
            h.holder for h in self._holdings if any((h.node, at) in partly_free for at, _ in h.devices)
        )
        return pieces, list(dict.fromkeys(holders))

    def _holders(self, name: str, places: Collection[int]) -> list[Worker | Group]:
        name = "GPU" if name == GPU_MEMORY else name
        chosen, nodes = set(places), {self.members[place] for place in places}
        here = (h for h in self._holdings if h.member in chosen or (h.member < 0 and h.node in nodes))
        return list(dict.fromkeys(holding.holder for holding in here if holding.amounts.get(name)))

    def _credit(self, holders: list[Worker | Group], lead: str = ", with the rest") -> str:
        named = [self._describe(holder) for holder in holders[:MOST_NAMED]]
        return f"{lead} held by {series(named + [''] * (len(holders) - len(named)))}" if holders else ""

    def _fix(self, name: str, places: Collection[int]) -> str:
        holders = self._holders(name, places)
        if self._group is not None:
            return "End a holder, use another bundle, or create the group with larger bundles."
        if any(isinstance(holder, Group) for holder in holders):
            return "A group keeps its bundles for its own work: place this in it, remove it, or add a node."
        return "An actor holds its share for life: end one, ask for less, or add a node."

    def _place(self, member: int) -> str:
        return self._node_names[self.members[member].spec.id] if self._group is None else f"bundle {member}"

    def _gpu(self, node: Node, device: int) -> str:
        where = f" of {self._node_names[node.spec.id]}" if len(self._node_names) > 1 else ""
        return f"GPU {node.spec.devices[device][0]}{where}"


def _is_picky(needed: Mapping[str, int]) -> bool:
    return "GPU" in needed and any(name == GPU_MEMORY or name.startswith(MODEL_PREFIX) for name in needed)


def _share_of(needed: Mapping[str, int], size: int) -> int:
    """What the request takes of each device, if that has this size."""
    if GPU_MEMORY not in needed:
        return min(needed["GPU"], WHOLE)
    return -(-needed[GPU_MEMORY] // size) if size else WHOLE + 1


def _suffice(needed: Mapping[str, int], slices: list[_Slice], free: bool) -> bool:
    fitting = sum(_share_of(needed, each.size) <= (each.free if free else each.owned) for each in slices)
    return fitting * WHOLE >= needed["GPU"]


def _gpu_need(needed: Mapping[str, int]) -> str:
    models = [name.removeprefix(MODEL_PREFIX) for name in needed if name.startswith(MODEL_PREFIX)]
    need = f"{amount(GPU_MEMORY, needed[GPU_MEMORY])} on one device" if GPU_MEMORY in needed else ""
    return (need or amount("GPU", needed["GPU"])) + (f" of the type {series(models)}" if models else "")
