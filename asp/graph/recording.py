"""Records the ATen ops of one real forward pass as an FX graph.

`torch.export` is not used, because it patches torch for the whole process and cannot follow control
flow that depends on integer inputs, such as a model that counts its image tokens. The recorder is a
`TorchDispatchMode` instead, which affects only its own thread. Run it in inference mode, where it
sees ops such as `linear` before torch decomposes them.
"""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from asp._compat.library import written_arguments
from asp._compat.tensors import TorchDispatchMode, tree_map_only
from asp._native import is_plain_tensor
from asp.graph.nested import tensors_in

# These ops and methods hand a tensor's values to Python, which may then branch on them.
_VALUE_READING_OPS = ("item", "is_nonzero", "_local_scalar_dense", "equal", "allclose")
_VALUE_READING_METHODS = (Tensor.tolist, Tensor.numpy, Tensor.__array__)


class DisableFastPaths(TorchFunctionMode):
    """Makes torch's attention and encoder layers run op by op, so that their matmuls are recorded.

    Those layers skip their fused kernels whenever any function mode is active. This mode also tells
    the recorder about calls such as `tolist()`, which read a tensor's values without going through
    the dispatcher.
    """

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _VALUE_READING_METHODS:
            self._recorder.check_value_read(self._recorder.node_of(args[0]))
        return func(*args, **kwargs or {})


class Recorder(TorchDispatchMode):
    """Runs each op and adds it to `graph`. Writes to the model's parameters are not executed."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.graph, self._nodes = fx.Graph(), WeakIdKeyDictionary()
        self._depends_on_floats: set[fx.Node] = set()  # Computed from float inputs or weights.
        self._constants: set[fx.Node] = set()  # Computed from no input or weight at all.
        self._parameter_storages = set(map(_storage_id, model.parameters()))

    def node_of(self, tensor: Tensor) -> fx.Node:
        """Return the tensor's node. A tensor that no recorded op produced gets a placeholder."""
        if tensor not in self._nodes:
            self._set_result(self.graph.placeholder("given"), tensor)
            if tensor.is_floating_point():
                self._depends_on_floats.add(self._nodes[tensor])
        return self._nodes[tensor]  # type: ignore[no-any-return]

    def check_value_read(self, node: fx.Node) -> None:
        """Raise if Python is about to read a value that depends on float inputs or weights.

        The model may branch on that value. The recorded graph would then be wrong for other inputs.
        """
        if node in self._depends_on_floats:
            # The message is a clause about the model, for the caller to put in a sentence.
            raise ValueError("its control flow depends on the values of its activations")

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        node = self.graph.call_function(op, *tree_map_only(Tensor, self.node_of, (args, kwargs)))
        if not self._depends_on_floats.isdisjoint(node.all_input_nodes):
            self._depends_on_floats.add(node)
        if op.overloadpacket.__name__ in _VALUE_READING_OPS:
            self.check_value_read(node)
        for written in tensors_in(list(written_arguments(op, args, kwargs))):
            if _storage_id(written) in self._parameter_storages:
                # Skip the op, so that the parameter keeps its values.
                return written
        result = op(*args, **kwargs)
        if self._constants.issuperset(node.all_input_nodes):
            self._constants.add(node)
            if isinstance(result, Tensor) and result.is_inference():
                # The model may keep this constant in a global cache and use it later in training,
                # where autograd rejects inference tensors. So hand out a normal tensor.
                with torch.inference_mode(False):
                    result = result.clone()
        self._set_result(node, result)
        return result

    def _set_result(self, node: fx.Node, result: object) -> None:
        """Link the result's tensors to the node, through `getitem` nodes if there are several."""
        node.meta["val"] = tree_map_only(Tensor, _meta_like, result)
        if isinstance(result, Tensor):
            self._nodes[result] = node
        elif isinstance(result, (list, tuple)):
            for index, item in enumerate(result):
                item_node = self.graph.call_function(operator.getitem, (node, index))
                self._set_result(item_node, item)
                if node in self._depends_on_floats:
                    self._depends_on_floats.add(item_node)


def _meta_like(tensor: Tensor) -> Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


def _storage_id(tensor: Tensor) -> int:
    """Identify the tensor's memory. A sparse tensor or a subclass is identified as an object."""
    return id(tensor.untyped_storage() if is_plain_tensor(tensor) else tensor)
