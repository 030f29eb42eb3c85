"""Traces a model into an FX graph that AOTInductor can compile.

The graph takes and returns only flat tensors, and its sparse matmuls call asp's ops. Replacing the
matmuls by those ops is called *lowering*. The *manifest* is the JSON description that is stored in
the exported file, from which the runtime learns how to call the model.

`capture_call` traces a model's ordinary `forward`. `capture_step` traces a *decoding step*, the
wrapper through which a causal language model generates text with a key-value cache.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn

from asp._compat.ahead_of_time import shape_guards, symbolic_shape, unspecialized_ones
from asp._compat.dynamo import example_value
from asp._compat.library import op_namespace
from asp._compat.tensors import tree_leaves
from asp.compiler import mask_lookup
from asp.compiler.lowering import lower
from asp.compiler.plan import Options
from asp.compiler.weights import attribute_values
from asp.exporting.example import Example
from asp.exporting.signature import describe_optional_inputs, flatten_inputs, flatten_output
from asp.exporting.sizes_of_one import Sizes, verified_sizes_of_one, widen_sizes_of_one
from asp.exporting.unpadding import without_padding
from asp.ops.native import is_native
from asp.runtime.structure import unflatten
from asp.state.runs import OUTPUT

_BUILT_IN_NAMESPACES = (None, "aten", "prims", "higher_order")
_TEXT_INPUTS, _NO_LIMIT = ("input_ids", "attention_mask", "token_type_ids"), 2**31
_TRACING_FAILED = "torch.export cannot capture"


class Captured(NamedTuple):
    """A traced and lowered model."""

    module: fx.GraphModule  # It takes flat tensors, and returns a tuple of tensors.
    inputs: list[Tensor]  # Example inputs.
    # The inputs as traced: fake tensors with symbolic sizes, under their names in error messages.
    fake_inputs: dict[str, Tensor]
    # torch.export assumes that dynamic sizes are at least 2. Each dict here gives every symbolic
    # size a value, and some of them 1. The graph was tested at those sizes, and matched the model.
    verified_sizes: list[Sizes]
    manifest: dict[str, Any]  # The entries of the export's manifest that say how to call the model.

    @property
    def weight_bytes(self) -> int:
        values = set(attribute_values(self.module).values())
        return sum(value.nbytes for value in values if isinstance(value, Tensor))


def capture_call(model: nn.Module, example: Example, dynamic_shapes: Any) -> Captured:
    """Trace the model's `forward` on `example`, which holds the arguments of one call by name.

    `dynamic_shapes` is as for `torch.export`.
    """
    with explain_failure(model, _TRACING_FAILED):
        # torch.export would make a size of 1 constant, so enlarge each dynamic size that is 1.
        example, output = widen_sizes_of_one(model, example, dynamic_shapes)
        module = _trace(model, *example.copy_arguments(), dynamic_shapes)
        # `inputs` are the flat tensors. `arguments` describes how each argument nests them.
        inputs, arguments = flatten_inputs(module, example.arguments)

        def require_same_output(tensors: list[Tensor]) -> None:
            """Raise unless the graph and the model give the same output for these flat inputs."""
            given = {name: unflatten(nesting, tensors) for name, nesting in arguments.items()}
            expected = _numeric_leaves(example._replace(arguments=given).run(model))
            # The graph runs on copies of its buffers, so that the export stores them unchanged.
            buffers = {name: buffer.clone() for name, buffer in module.named_buffers()}
            actual = torch.func.functional_call(module, buffers, tuple(map(torch.clone, tensors)))
            torch.testing.assert_close(
                _numeric_leaves(actual), expected, rtol=1e-2, atol=1e-3, equal_nan=True
            )

        verified = verified_sizes_of_one([*inputs.values()], _fakes(module), require_same_output)
        manifest = {
            "positional": example.positional_names,
            "arguments": arguments,
            "output": flatten_output(module, output),
            # The inputs, such as `token_type_ids`, that the runtime may fill in or ignore.
            "optional": describe_optional_inputs(model, example.arguments),
        }
        return _lower(module, inputs, verified, manifest)


def for_text(captured: Captured) -> Captured:
    """Make a text model's graph skip padding if it can, and describe its inputs in the manifest.

    Any graph that does not take padded texts of a dynamic length is returned unchanged.
    """
    fakes = captured.fake_inputs
    if not {"input_ids", "attention_mask"} <= set(fakes) <= set(_TEXT_INPUTS):
        return captured
    shapes = [symbolic_shape(fake) for fake in fakes.values()]
    if not all(len(shape) == 2 and all(size.is_Symbol for size in shape) for shape in shapes):
        return captured
    module = without_padding(captured.module, dict(zip(fakes, captured.inputs, strict=True)))
    longest = shape_guards(fakes.values())[1][shapes[0][1]].upper
    max_tokens = int(longest) if longest < _NO_LIMIT else None
    text = {"skips_padding": module is not None, "max_tokens": max_tokens}
    manifest = {**captured.manifest, "text": text}
    return captured._replace(module=module or captured.module, manifest=manifest)


def capture_step(step: Any) -> Captured:
    """Trace a `DecodingStep` from `asp.hf`, so that it is valid for all sizes from 1 up."""
    with explain_failure(step.model, _TRACING_FAILED):
        args, dynamic_shapes = step.example()
        # In this context, the tracer does not assume that a dynamic size is at least 2.
        with unspecialized_ones():
            module = _trace(step, args, {}, dynamic_shapes)
        # Make the graph return a flat tuple. The empty tensor stands for the step's one output.
        flatten_output(module, torch.empty(0))
        names = (node.name for node in module.graph.find_nodes(op="placeholder"))
        inputs = dict(zip(names, tree_leaves(args), strict=True))
        # The list of verified sizes is empty, because this trace already covers sizes of 1.
        return _lower(module, inputs, [], {"language_model": step.description()})


@contextlib.contextmanager
def explain_failure(model: nn.Module, failure: str) -> Iterator[None]:
    """Turn an error into a short ValueError that begins with `failure` and the model's name.

    The tracer's and Inductor's errors run to pages, so only their first paragraph is quoted.
    """
    try:
        yield
    except (OSError, MemoryError, Warning):
        raise
    except Exception as error:
        cause = " ".join(str(error).strip().split("\n\n")[0].split())[:600] or type(error).__name__
        raise ValueError(
            f"{failure} {type(model).__name__}: {cause.rstrip('.')}. asp.compile and asp.pack run "
            "any model, and asp.save_compressed stores it."
        ) from error


def graph_modules(module: nn.Module) -> list[fx.GraphModule]:
    """Return the traced module and its subgraphs, such as the branches of a `torch.cond`."""
    return [submodule for submodule in module.modules() if isinstance(submodule, fx.GraphModule)]


def _trace(model: nn.Module, args: Any, kwargs: Any, dynamic_shapes: Any) -> fx.GraphModule:
    """Return the graph that `torch.export` traces, with flat inputs and outputs."""
    program = torch.export.export(model, args, kwargs, dynamic_shapes=dynamic_shapes)
    module: Any = program.module(check_guards=False)
    module.graph.set_codegen(fx.graph.CodeGen())  # This drops the code that nests and flattens.
    return fx.GraphModule(module, module.graph)


def _fakes(module: fx.GraphModule) -> list[Tensor]:
    """Return the graph's inputs as traced: fake tensors with symbolic sizes."""
    return [example_value(node) for node in module.graph.find_nodes(op="placeholder")]


def _numeric_leaves(output: Any) -> list[Any]:
    return [leaf for leaf in tree_leaves(output) if not isinstance(leaf, str | None)]


def _lower(
    module: fx.GraphModule,
    inputs: dict[str, Tensor],
    verified_sizes: list[Sizes],
    manifest: dict[str, Any],
) -> Captured:
    """Move the graph's sparse matmuls to asp's ops, and warn of pruned weights that stay dense."""
    _merge_tied_weights(module)
    # "sparse" asks for sparse kernels without timing them against dense ones. With `is_export`, a
    # matmul is lowered only if the compact weight that asp's op reads is smaller than the dense
    # one. `plans` maps each matmul that was found (a `match`) to its chosen kernels (a `plan`).
    plans, _ = lower(module, [], Options("sparse", is_export=True), is_for_inductor=True)
    # The reason why each weight with a pruning mask stays dense, unless the user excluded it.
    # `runs[OUTPUT]` lists the forward matmul's kernels with the reasons for them, and its last
    # entry is for the largest number of input rows.
    dense = {
        mask.name: plan.runs[OUTPUT][-1].reason
        for match, plan in plans.items()
        if not plan.is_lowered
        and (mask := mask_lookup.mask_of(match.weight.parameter)) is not None
        and not mask_lookup.exclusion(match.weight.parameter)
    }
    if dense:
        first = "; ".join(f"{name}: {reason}" for name, reason in list(dense.items())[:3])
        warnings.warn(f"{len(dense)} pruned weight(s) are exported dense ({first}).", stacklevel=2)
    module.graph.eliminate_dead_code()
    # A new GraphModule keeps only the attributes that its graph reads, which drops the dense
    # originals of the lowered weights.
    module = fx.GraphModule(module, module.graph)
    fake_inputs = dict(zip(inputs, _fakes(module), strict=True))
    manifest = {**manifest, "ops": _foreign_ops(module)}
    return Captured(module, list(inputs.values()), fake_inputs, verified_sizes, manifest)


def _merge_tied_weights(module: fx.GraphModule) -> None:
    """Read a tied weight through one node. AOTInductor would store a copy for each of its names."""
    first_nodes: dict[int, fx.Node] = {}
    for node, value in attribute_values(module).items():
        if (first := first_nodes.setdefault(id(value), node)) is not node:
            node.replace_all_uses_with(first)
            module.graph.erase_node(node)


def _foreign_ops(module: fx.GraphModule) -> list[str]:
    """Return the "namespace.name" of each custom op in the graph that is not one of asp's C++ ops.

    The export calls such ops through torch's dispatcher. So the libraries that define them must be
    imported before the export is loaded.
    """
    ops = {node.target for part in graph_modules(module) for node in part.graph.nodes}
    custom = (op for op in ops if op_namespace(op) not in _BUILT_IN_NAMESPACES)
    return sorted({str(op).rpartition(".")[0] for op in custom if not is_native(op)})
