"""The ATen graph of one real forward pass.

`torch.export` patches torch for the whole process, and cannot follow a model that counts its image
tokens. A dispatch mode belongs to its thread, and in inference mode it sees whole ops, such as
`linear`, as an export does.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from asp._compat.library import written_arguments
from asp._compat.tensors import TorchDispatchMode, tree_leaves, tree_map_only
from asp._native import has_memory

_READS = ("item", "is_nonzero", "_local_scalar_dense", "equal", "allclose")
_UNDISPATCHED_READS = (Tensor.tolist, Tensor.numpy, Tensor.__array__)


class Unfused(TorchFunctionMode):
    """Under any such mode, torch's attention and encoder layers leave their fused paths."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, call: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if call in _UNDISPATCHED_READS:
            self._recorder.refuse_read(self._recorder.node_of(args[0]))
        return call(*args, **kwargs or {})


class Recorder(TorchDispatchMode):
    """It drops writes to the model's parameters."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.graph, self._nodes = fx.Graph(), WeakIdKeyDictionary()
        self._from_floats: set[fx.Node] = set()
        self._constants: set[fx.Node] = set()
        self._kept = set(map(_storage_of, model.parameters()))

    def node_of(self, tensor: Tensor) -> fx.Node:
        if tensor not in self._nodes:
            self._note(self.graph.placeholder("given"), tensor)
            if tensor.is_floating_point():
                self._from_floats.add(self._nodes[tensor])
        return self._nodes[tensor]  # type: ignore[no-any-return]

    def refuse_read(self, node: fx.Node) -> None:
        if node in self._from_floats:
            raise ValueError("its path depends on the values of its activations")

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        node = self.graph.call_function(op, *tree_map_only(Tensor, self.node_of, (args, kwargs)))
        if not self._from_floats.isdisjoint(node.all_input_nodes):
            self._from_floats.add(node)
        if op.overloadpacket.__name__ in _READS:
            self.refuse_read(node)
        for each in tree_leaves(list(written_arguments(op, args, kwargs))):
            if isinstance(each, Tensor) and _storage_of(each) in self._kept:
                return each
        result = op(*args, **kwargs)
        if self._constants.issuperset(node.all_input_nodes):
            self._constants.add(node)
            if isinstance(result, Tensor) and result.is_inference():
                with torch.inference_mode(False):  # a global cache may keep it for training
                    result = result.clone()
        self._note(node, result)
        return result

    def _note(self, node: fx.Node, result: Any) -> None:
        node.meta["val"] = tree_map_only(Tensor, _shaped_like, result)
        if isinstance(result, Tensor):
            self._nodes[result] = node
        elif isinstance(result, (list, tuple)):
            for at, each in enumerate(result):
                self._note(part := self.graph.call_function(operator.getitem, (node, at)), each)
                if node in self._from_floats:
                    self._from_floats.add(part)


def _shaped_like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _storage_of(tensor: Tensor) -> int:
    return id(tensor.untyped_storage() if has_memory(tensor) else tensor)
