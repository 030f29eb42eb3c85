"""Follow a model's FX graph, and give each dimension of each parameter and buffer its axis."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

from torch import Tensor, fx, nn

from asp._compat.library import bound_arguments
from asp._compat.modules import unsaved_keys
from asp._compat.tensors import tree_leaves
from asp.calibration.batches import Batch
from asp.graph.capture import all_tensors, recorded
from asp.permutation.axes import Axes, Axis
from asp.permutation.rules import Value, rule_for

_ONLY_LOOK = ("aten._assert_tensor_metadata", "aten.sym_size")


class Dependencies:
    def __init__(self, model: nn.Module, batch: Batch) -> None:
        self.axes = Axes()
        self._held: dict[int, tuple[Tensor, Value]] = {}
        try:
            graph, tensors, _ = recorded(model, *batch.fresh(model))
        except Exception as error:
            cause = str(error).strip().partition("\n")[0]
            raise ValueError(
                f"permutation needs the graph of {type(model).__name__}, and it cannot be "
                f"captured with these inputs ({type(error).__name__}: {cause})."
            ) from error
        values: dict[fx.Node, Any] = {}
        for node in graph.nodes:
            if node in tensors:
                if node.users:
                    entry = (tensors[node], self._fresh(node.meta["val"]))
                    values[node] = self._held.setdefault(id(tensors[node]), entry)[1]
            else:
                values[node] = self._result(
                    node, *fx.node.map_arg((node.args, node.kwargs), values.get)
                )
        self._pin_lookalikes(all_tensors(model))
        saved = _saved_tensors(model)
        for tensor, own in self.tensors():
            if id(tensor) not in saved:  # a new model would make it in the old order
                self.axes.pin(own)

    def tensors(self) -> Iterator[tuple[Tensor, list[Axis]]]:
        return ((tensor, list(value.axes)) for tensor, value in self._held.values())

    def axes_of(self, tensor: Tensor) -> list[Axis]:
        """Empty for one that the graph does not use."""
        return list(self._held[id(tensor)][1].axes) if id(tensor) in self._held else []

    def _result(self, node: fx.Node, args: Any, kwargs: Any) -> Any:
        if node.target is operator.getitem and isinstance(args[0], (list, tuple)):
            return args[0][args[1]]
        if str(node.target).startswith(_ONLY_LOOK):
            return None
        example: Any = node.meta.get("val")
        rule = rule_for(node.target)
        examples = list(example) if isinstance(example, (list, tuple)) else [example]
        operands = [each.meta.get("val") for each in node.all_input_nodes]
        if rule is not None and all(map(_is_static, [*examples, *operands])):
            given = bound_arguments(node.target, args, kwargs)
            is_single = isinstance(example, Tensor)
            found = rule(
                self.axes, given, example.shape if is_single else [each.shape for each in examples]
            )
            if found is not None:
                return Value(found) if is_single else list(map(Value, found))
        result = (
            list(map(self._fresh, examples))
            if isinstance(example, (list, tuple))
            else self._fresh(example)
        )
        for each in tree_leaves((args, kwargs, result)):
            if isinstance(each, Value):
                self.axes.pin(each.axes)
        return result

    def _fresh(self, example: Any) -> Any:
        if not isinstance(example, Tensor):
            return None
        return Value(
            [self.axes.new(size if isinstance(size, int) else 0) for size in example.shape]
        )

    def _pin_lookalikes(self, tensors: list[Tensor]) -> None:
        """A tensor on a branch that the graph did not take may meet any channels of its sizes."""
        sizes = {
            size
            for each in tensors
            if id(each) not in self._held and each.is_floating_point()
            for size in each.shape
        }
        storages: dict[int, list[Tensor]] = {}
        for tensor in tensors:
            storages.setdefault(tensor.data_ptr(), []).append(tensor)
        for tensor, own in self.tensors():
            is_aliased = len(storages[tensor.data_ptr()]) > 1  # it would be reordered twice
            self.axes.pin(axis for axis in own if is_aliased or self.axes.size(axis) in sizes)


def _saved_tensors(model: nn.Module) -> set[int]:
    """The ids of those that a checkpoint holds."""
    unsaved = {
        f"{name}.{key}".lstrip(".")
        for name, module in model.named_modules()
        for key in unsaved_keys(module)
    }
    state = model.state_dict(keep_vars=True)
    return {id(each) for key, each in state.items() if key not in unsaved}


def _is_static(example: Any) -> bool:
    return isinstance(example, Tensor) and all(isinstance(size, int) for size in example.shape)
