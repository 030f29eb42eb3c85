"""From a model to a graph of tensors alone, with its sparse products on asp's ops."""

from __future__ import annotations

import operator
import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from asp._compat.ahead_of_time import unspecialized_ones
from asp._compat.dynamo import example_value
from asp._compat.library import op_namespace
from asp._compat.tensors import tree_leaves
from asp.compiler import mask_lookup
from asp.compiler.lowering import lower
from asp.compiler.plan import PACKED, Options
from asp.exporting.example import Example, own_copy
from asp.ops.native import is_native
from asp.runtime.optional_inputs import describe_optional
from asp.runtime.sizes_of_one import Sizes, proven_ones, widened
from asp.runtime.structure import Description, build, describe
from asp.state.runs import OUTPUT

_CLOSE: dict[str, Any] = {"rtol": 1e-2, "atol": 1e-3}
_BUILT_IN = (None, "aten", "prims", "higher_order")


class Captured(NamedTuple):
    module: fx.GraphModule  # takes tensors, and gives a tuple of them
    inputs: list[Tensor]
    fakes: list[Tensor]  # the inputs as traced
    proven: list[Sizes]  # with a 1 among them
    signature: dict[str, Any]  # for the manifest

    @property
    def weight_bytes(self) -> int:
        nodes = self.module.graph.find_nodes(op="get_attr")
        values = {operator.attrgetter(str(node.target))(self.module) for node in nodes}
        return sum(value.nbytes for value in values if isinstance(value, Tensor))


def capture_call(model: nn.Module, example: Example, dynamic_shapes: Any) -> Captured:
    positional, names = example.positional, list(example.arguments)
    if isinstance(dynamic_shapes, (tuple, list)):
        by_name = dict(zip(names, dynamic_shapes, strict=False))
    else:
        by_name = dynamic_shapes
    wider = example._replace(arguments=widened(example.arguments, by_name))
    try:
        example, output = wider, wider.run(model)
    except Exception:  # `Dim.AUTO` may stand at a size that has to be 1
        output = example.run(model)
    module = _trace(model, *example.split(), dynamic_shapes)
    inputs, arguments = _keep_tensor_inputs(module.graph, example.arguments)
    results = _keep_computed_outputs(module.graph, output)
    module.recompile()

    def agree(tensors: list[Tensor]) -> bool:
        smaller = {name: build(each, tensors) for name, each in arguments.items()}
        expected = example._replace(arguments=smaller).run(model)
        actual = build(results, _run_without_writes(module, tensors))
        torch.testing.assert_close(*map(_leaves, (actual, expected)), equal_nan=True, **_CLOSE)
        return True

    proven = proven_ones(inputs, _fakes(module), agree)
    signature = {"positional": positional, "arguments": arguments, "output": results}
    signature["optional"] = describe_optional(model, example.arguments)
    return _lowered(module, inputs, signature, proven)


def capture_step(step: Any) -> Captured:
    args, dynamic_shapes = step.example()
    with unspecialized_ones():
        module = _trace(step, args, {}, dynamic_shapes)
    _keep_computed_outputs(module.graph, torch.empty(0))
    return _lowered(module, tree_leaves(args), {"language_model": step.description()}, [])


def _trace(model: nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any) -> fx.GraphModule:
    program = torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes)
    module: Any = program.module(check_guards=False)
    module.graph.set_codegen(fx.graph.CodeGen())
    return fx.GraphModule(module, module.graph)


def _lowered(
    module: fx.GraphModule, inputs: list[Tensor], signature: dict[str, Any], proven: list[Sizes]
) -> Captured:
    _merge_tied_weights(module)
    _lower(module)
    signature = {**signature, "ops": _foreign_ops(module)}
    return Captured(fx.GraphModule(module, module.graph), inputs, _fakes(module), proven, signature)


def _run_without_writes(module: fx.GraphModule, inputs: list[Tensor]) -> Any:
    """Its buffers go into the file as they are now."""
    copies = {name: each.clone() for name, each in module.named_buffers()}
    return torch.func.functional_call(module, copies, tuple(map(torch.clone, inputs)))


def _fakes(module: fx.GraphModule) -> list[Tensor]:
    return [example_value(node) for node in module.graph.find_nodes(op="placeholder")]


def _leaves(output: Any) -> list[Any]:
    found: list[Any] = []
    describe(output, lambda leaf: found.append(leaf) or {})  # type: ignore[func-returns-value]
    return [each for each in found if not isinstance(each, str)]


def graphs_of(module: nn.Module) -> list[fx.Graph]:
    """Its own, and the branches and bodies in it."""
    return [each.graph for each in module.modules() if isinstance(each, fx.GraphModule)]


def _keep_tensor_inputs(
    graph: fx.Graph, arguments: Mapping[str, Any]
) -> tuple[list[Tensor], dict[str, Description]]:
    for node in graph.find_nodes(op="placeholder"):
        if node.meta.get("val", node) is None:  # torch has none for a dataclass's None
            graph.erase_node(node)
    placeholders, tensors = iter(graph.find_nodes(op="placeholder")), []

    def leaf(value: Any) -> Description:
        if value is None:
            return {"constant": None}
        node = next(placeholders)
        if isinstance(value, Tensor):
            tensors.append(own_copy(value))
            return {"tensor": len(tensors) - 1}
        if node.users:
            raise TypeError(f"only tensors can be dynamic, and {node.name} is {value!r}.")
        graph.erase_node(node)
        return {"constant": value}

    return tensors, {name: describe(each, leaf) for name, each in arguments.items()}


def _keep_computed_outputs(graph: fx.Graph, output: Any) -> Description:
    last = graph.output_node()
    traced, nodes = (each for each in tree_leaves(last.args) if each is not None), []

    def leaf(value: Any) -> Description:
        if value is None:
            return {"constant": None}
        if not isinstance(node := next(traced), fx.Node):
            return {"constant": node}
        if not isinstance(value, Tensor):
            with graph.inserting_before(last):
                dtype = torch.float64 if isinstance(value, float) else torch.tensor(value).dtype
                node = graph.call_function(
                    torch.ops.aten.full.default, ([], node), {"dtype": dtype}
                )
        nodes.append(node)
        return {"tensor" if isinstance(value, Tensor) else "number": len(nodes) - 1}

    description = describe(output, leaf)
    last.args = (tuple(nodes),)
    return description


def _merge_tied_weights(module: fx.GraphModule) -> None:
    """AOTInductor would store a tensor once for each of its names."""
    first: dict[int, fx.Node] = {}
    for node in list(module.graph.find_nodes(op="get_attr")):
        kept = first.setdefault(id(operator.attrgetter(str(node.target))(module)), node)
        if kept is not node:
            node.replace_all_uses_with(kept)
            module.graph.erase_node(node)


def _lower(module: fx.GraphModule) -> None:
    plans, _ = lower(module, [], Options(PACKED), is_for_inductor=True)
    left = {
        mask.name: plan.runs[OUTPUT][-1].reason
        for match, plan in plans.items()
        if not plan.is_lowered
        and (mask := mask_lookup.mask_of(match.weight.parameter)) is not None
        and not mask_lookup.exclusion(match.weight.parameter)
    }
    if left:
        listed = "; ".join(f"{name}: {reason}" for name, reason in list(left.items())[:3])
        warnings.warn(f"{len(left)} pruned weight(s) are exported dense ({listed}).", stacklevel=2)
    module.graph.eliminate_dead_code()


def _foreign_ops(module: fx.GraphModule) -> list[str]:
    """Those that run through the dispatcher, so that their library must be loaded."""
    targets = {node.target for graph in graphs_of(module) for node in graph.nodes}
    foreign = (each for each in targets if op_namespace(each) not in _BUILT_IN)
    return sorted({str(each).rpartition(".")[0] for each in foreign if not is_native(each)})
