"""Walks a model's graph, and assigns an axis to each dimension of each parameter and buffer.

The axes tell asp how it may reorder channels before n:m pruning without changing the model's
outputs. An *axis* is a set of channels with one order: dimensions with the same axis must be
reordered together. A *pinned* axis must keep its order. `Axes` holds all axes and their relations,
and a `TensorAxes` is a tuple with the axis of each dimension of one tensor. A *rule* is a function
that derives the axes of an op's result from those of its operands.
"""

from __future__ import annotations

import collections
import operator
from typing import Any

from torch import Tensor, fx, nn

from asp._compat.library import bound_arguments
from asp._compat.modules import unsaved_keys
from asp._compat.tensors import tree_leaves
from asp._text import first_line
from asp.calibration.batches import Batch
from asp.graph.capture import all_tensors, record_forward_pass
from asp.permutation.axes import Axes, Axis
from asp.permutation.rules import TensorAxes, rule_for

_READS_ONLY_METADATA = ("aten._assert_tensor_metadata", "aten.sym_size")


class Dependencies:
    """The axes of a model's tensors, found by recording one forward pass on `batch`."""

    def __init__(self, model: nn.Module, batch: Batch) -> None:
        self.axes = Axes()
        # The model's tensors that the forward pass uses, with their axes. The keys are their ids.
        self.tensors: dict[int, tuple[Tensor, TensorAxes]] = {}
        try:
            # `tensor_of` maps the nodes of the model's parameters and buffers to those tensors.
            graph, tensor_of, _ = record_forward_pass(model, *batch.copy_arguments(model))
        except Exception as error:
            raise ValueError(
                f"permutation needs the graph of {type(model).__name__}, which cannot be "
                f"captured with these inputs ({type(error).__name__}: {first_line(error)})."
            ) from error
        results: dict[fx.Node, Any] = {}  # What each node returns, with `TensorAxes` for tensors.
        for node in graph.nodes:
            if node not in tensor_of:
                args, kwargs = fx.node.map_arg((node.args, node.kwargs), results.get)
                results[node] = self._propagate(node, args, kwargs)
            elif node.users:  # One of the model's tensors, which some op reads.
                entry = (tensor_of[node], self._new_axes(node.meta["val"]))
                results[node] = self.tensors.setdefault(id(tensor_of[node]), entry)[1]
        self._pin_unsafe_axes(model)

    def axes_of(self, tensor: Tensor) -> list[Axis]:
        """Return the axis of each dimension, or [] if the forward pass does not use the tensor."""
        return list(self.tensors[id(tensor)][1]) if id(tensor) in self.tensors else []

    def _propagate(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        """Return the axes of the node's result. Its tensor arguments come as `TensorAxes`."""
        if node.target is operator.getitem and type(args[0]) in (list, tuple):
            return args[0][args[1]]
        if str(node.target).startswith(_READS_ONLY_METADATA):
            return None
        # The op's recorded result, with meta tensors that have only a shape and a dtype.
        example: Any = node.meta.get("val")
        is_list, rule = isinstance(example, (list, tuple)), rule_for(node.target)
        outputs = list(example) if is_list else [example]
        operands = [operand.meta.get("val") for operand in node.all_input_nodes]
        if rule is not None and all(map(_has_static_shape, [*outputs, *operands])):
            shape = [output.shape for output in outputs] if is_list else example.shape
            found = rule(self.axes, bound_arguments(node.target, args, kwargs), shape)
            if found is not None:  # A rule returns None for a call that it does not understand.
                return list(map(TensorAxes, found)) if is_list else TensorAxes(found)
        # Nothing is known about this op, so none of its operands and results may be reordered.
        result = list(map(self._new_axes, outputs)) if is_list else self._new_axes(example)
        for leaf in tree_leaves((args, kwargs, result)):
            if isinstance(leaf, TensorAxes):
                self.axes.pin(leaf)
        return result

    def _new_axes(self, example: object) -> Any:
        """Return new axes for a tensor, or None for another value. A dynamic size counts as 0."""
        if not isinstance(example, Tensor):
            return None
        return TensorAxes(self.axes.new(n if isinstance(n, int) else 0) for n in example.shape)

    def _pin_unsafe_axes(self, model: nn.Module) -> None:
        """Pin the axes that the graph alone would allow to be reordered, but that are not safe."""
        tensors, saved = all_tensors(model), _saved_tensor_ids(model)
        # A tensor that this forward pass did not use may be used on another branch of the model's
        # code, together with any axis of the same size as one of its dimensions. So all axes of
        # those sizes are pinned.
        unused = (t for t in tensors if id(t) not in self.tensors and t.is_floating_point())
        unused_sizes = {size for tensor in unused for size in tensor.shape}
        count_by_address = collections.Counter(tensor.data_ptr() for tensor in tensors)
        for tensor, axes in self.tensors.values():
            self.axes.pin(axis for axis in axes if self.axes.size(axis) in unused_sizes)
            # Memory that two tensors share would be reordered twice. A tensor that is missing from
            # checkpoints would be rebuilt in the old order when the model is loaded.
            if count_by_address[tensor.data_ptr()] > 1 or id(tensor) not in saved:
                self.axes.pin(axes)


def _saved_tensor_ids(model: nn.Module) -> set[int]:
    """Return the ids of the tensors that a checkpoint of the model holds."""
    modules = model.named_modules()
    unsaved = {f"{name}.{key}".lstrip(".") for name, mod in modules for key in unsaved_keys(mod)}
    state = model.state_dict(keep_vars=True)
    return {id(tensor) for key, tensor in state.items() if key not in unsaved}


def _has_static_shape(example: object) -> bool:
    return isinstance(example, Tensor) and all(isinstance(size, int) for size in example.shape)
