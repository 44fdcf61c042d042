"""Takes the tensors out of any value, and puts others in their places."""

from __future__ import annotations

import io
import pickle
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cloudpickle

from aliquot._core import ObjectRef
from aliquot._store.serializers import registered


class Skeleton(NamedTuple):
    """A value without its tensors."""

    pickled: bytes
    others: list[Any]  # What the runtime has its own way to pickle: references, arrays, registered classes.
    traits: list[tuple[bool, bool]]  # Of each tensor: whether it is a Parameter, and whether it needs grad.

    def filled(self, tensors: Sequence[Any]) -> Any:
        import torch

        restored = [
            torch.nn.Parameter(tensor, needs_grad) if is_parameter else tensor.requires_grad_(needs_grad)
            for tensor, (is_parameter, needs_grad) in zip(tensors, self.traits, strict=True)
        ]
        return _Filler(io.BytesIO(self.pickled), restored, self.others).load()


def split(value: object, is_wanted: Callable[[Any], bool]) -> tuple[Skeleton, list[Any]]:
    """The skeleton, and the dense tensors that are wanted. They are the value's own, and not copies."""
    torch, stream = sys.modules["torch"], io.BytesIO()
    splitter = _Splitter(stream, torch, is_wanted)
    splitter.dump(value)
    traits = [(type(each) is torch.nn.Parameter, each.requires_grad) for each in splitter.tensors]
    return Skeleton(stream.getvalue(), splitter.others, traits), splitter.tensors


class OnDevice:
    """Unpickles as the value, with its tensors on the receiver's "cpu" or "cuda"."""

    def __init__(self, value: object, device: str) -> None:
        skeleton, tensors = split(value, lambda tensor: True)
        self._parts = skeleton, [each.detach().cpu() for each in tensors], device

    def __reduce__(self) -> tuple[Any, ...]:
        return _move, self._parts


def on_device(value: object, device: str) -> object:
    return OnDevice(value, device) if device and "torch" in sys.modules else value


def _move(skeleton: Skeleton, tensors: list[Any], device: str) -> Any:
    return skeleton.filled([each.to(device) for each in tensors])


class _Splitter(cloudpickle.Pickler):
    def __init__(self, stream: io.BytesIO, torch: Any, is_wanted: Callable[[Any], bool]) -> None:
        super().__init__(stream, protocol=5)
        self._torch, self._is_wanted = torch, is_wanted
        numpy = sys.modules.get("numpy")
        self._set_aside = (torch.Tensor, ObjectRef, *([numpy.ndarray] if numpy else []))
        self._places: dict[int, int] = {}
        self.tensors: list[Any] = []
        self.others: list[Any] = []

    def persistent_id(self, value: Any) -> int | None:
        """A position among the tensors, or the complement of one among the others."""
        if not (isinstance(value, self._set_aside) or type(value) in registered):
            return None
        if id(value) not in self._places:
            is_taken = self._is_dense(value) and self._is_wanted(value)
            self._places[id(value)] = len(self.tensors) if is_taken else ~len(self.others)
            (self.tensors if is_taken else self.others).append(value)
        return self._places[id(value)]

    def _is_dense(self, value: Any) -> bool:
        torch = self._torch
        return (
            type(value) in (torch.Tensor, torch.nn.Parameter)
            and value.layout is torch.strided
            and value.device.type in ("cpu", "cuda")
            and not (value.is_quantized or value.is_nested)
        )


class _Filler(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO, tensors: list[Any], others: list[Any]) -> None:
        super().__init__(stream)
        self._tensors, self._others = tensors, others

    def persistent_load(self, place: int) -> Any:
        return self._tensors[place] if place >= 0 else self._others[~place]
