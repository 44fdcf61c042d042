"""Graphs of calls: build one with `.bind()` in place of `.remote()`, and run it with `execute`."""

from aliquot._api.graphs.compiled import CompiledDAG, CompiledDAGRef
from aliquot._api.graphs.nodes import (
    ClassMethodNode,
    ClassNode,
    DAGInputData,
    DAGNode,
    FunctionNode,
    InputAttributeNode,
    InputNode,
    MultiOutputNode,
)

__all__ = [
    "ClassMethodNode",
    "ClassNode",
    "CompiledDAG",
    "CompiledDAGRef",
    "DAGInputData",
    "DAGNode",
    "FunctionNode",
    "InputAttributeNode",
    "InputNode",
    "MultiOutputNode",
]
