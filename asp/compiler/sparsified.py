"""Runs matmuls sparse if their weight or input comes from `training.semi_structured_sparsify`.

Such an operand is called *sparsified*: it is 2:4 along both its rows and its columns, and it is
computed anew on each call. This compiler pass *lowers* the matmul, that is, replaces it by the op
`sparsifying_linear`. At run time, that op picks the sparse or the dense kernel. For the sparse one,
it *packs* the operand into the compact form that the kernel reads.

A `Scope` is a graph with its weights and the real values of its inputs. A `Matmul` holds a node's
operands, with one of them taken as the weight. `example_value` returns a node's fake tensor.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor, fx, nn
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from asp._compat.dynamo import example_value, is_under_torch_func
from asp._native import is_plain_tensor
from asp.backends.cpu import CPU
from asp.backends.devices import backend_for
from asp.compiler import mask_lookup
from asp.compiler.match import why_not_linear
from asp.compiler.rewrite import replace_matmul
from asp.compiler.weights import Scope, is_written, origin_of
from asp.graph.matmuls import CASTS, Matmul, is_transpose, matmuls_of, operation_name
from asp.masks.checks import calculate_density, satisfies_pattern
from asp.masks.pattern import MASK_2D_BEST, NM
from asp.training import ops

# A zero in the first argument of these ops stays a zero in the result.
_KEEPS_ZEROS = (*CASTS, "relu", "gelu", "silu", "tanh", "abs", "neg", "square", "detach", "dropout")
_RESHAPES = ("view", "reshape", "flatten", "unsqueeze", "squeeze")
_SCALINGS = ("mul", "imul", "truediv", "itruediv", "div")


def lower_sparsified(scope: Scope, kernels: str) -> None:
    """Replace each matmul that has a sparsified operand.

    `kernels` is "auto", "sparse" or "dense", as in `asp.compile`.
    """
    for node in list(scope.module.graph.nodes):
        # `asp.training.SemiSparseLinear`, a layer that sparsifies its own weight, calls the op
        # itself. Set the op's last argument to the user's `kernels`.
        if node.target is ops.sparsifying_linear:
            node.update_arg(len(node.args) - 1, kernels)
        # For `a @ b`, this takes `b` as the weight. Either operand may be the sparsified one.
        matmul = next(matmuls_of(node), None)
        if matmul is not None and kernels != "dense" and _should_lower(matmul, scope):
            _lower(matmul, scope, kernels)


def _lower(matmul: Matmul, scope: Scope, kernels: str) -> None:
    # `is_weight` tells the op whether the weight or the input is the sparsified operand.
    dtype, is_weight = example_value(matmul.node).dtype, _is_sparsified(matmul.weight, scope)
    options = (dtype, is_weight, True, kernels)  # True says that the operand is masked already.
    replace_matmul(matmul, lambda *operands: ops.sparsifying_linear(*operands, *options))


def _should_lower(matmul: Matmul, scope: Scope) -> bool:
    """Return whether the matmul has a sparsified operand, and can be expressed as a linear."""
    output = example_value(matmul.node)
    if matmul.operation.startswith("conv") or not isinstance(output, Tensor):
        return False
    if not (_is_sparsified(matmul.weight, scope) or _is_sparsified(matmul.input, scope)):
        return False
    # If the operand comes from a parameter, `origin` is the pair (that weight, the operand's view
    # of it), and otherwise None. The parameter has a mask if asp pruned it.
    origin = origin_of(matmul.weight, scope)
    if origin is not None and mask_lookup.mask_of(origin[0].parameter):
        return False  # A pruned weight is the better sparse operand, as it is packed only once.
    # `why_not_linear` returns a reason, such as a batch of weight matrices, or else None.
    return not (why_not_linear(matmul) or output.is_nested or is_under_torch_func(output))


def _is_sparsified(node: object, scope: Scope) -> bool:
    """Return whether the value of `node` is 2:4 along both its rows and its columns.

    On the CPU, packing verifies the pattern on every call and falls back to a dense matmul, so a
    good guess is enough. Nothing verifies it on a GPU, so there the pattern must be certain.
    """
    if not isinstance(node, fx.Node) or not isinstance(value := example_value(node), Tensor):
        return False
    # A backend is a device's set of sparse kernels. Tests give CPU tensors the GPU's backend.
    may_guess = value.is_cpu and backend_for(value) is CPU
    # `is_written` says that the graph modifies the tensor in place, which may break its pattern.
    if value.dim() == 0 or not value.is_floating_point() or (not may_guess and is_written(node)):
        return False
    if node.target is ops.sparsify:  # The op behind `semi_structured_sparsify`.
        return True
    if node.target is ops.sparsify_like:  # It applies the pattern of its second argument.
        return may_guess or _is_sparsified(node.args[1], scope)
    if node in scope.inputs:  # It may have been sparsified before this graph.
        return may_guess and _looks_sparsified(scope.inputs[node])
    operation = operation_name(node).removesuffix("_")
    if operation in _SCALINGS and may_guess:  # Only a guess: zero times inf is NaN, not zero.
        operands = node.args[:2]
    elif operation in _KEEPS_ZEROS + _RESHAPES:
        operands = node.args[:1]
    else:
        return value.dim() == 2 and is_transpose(node) and _is_sparsified(node.args[0], scope)
    return any(_is_sparsified(arg, scope) and _has_same_rows(arg, value) for arg in operands)


def _has_same_rows(operand: Any, result: Tensor) -> bool:
    """Return whether both have the same shape once their leading dimensions are flattened."""
    sizes = ((tensor.numel(), tensor.shape[-1]) for tensor in (example_value(operand), result))
    return statically_known_true(sym_eq(*sizes))


def _looks_sparsified(tensor: Tensor) -> bool:
    """Return whether an input is 2:4 both ways, with too many non-zeros for that to be chance."""
    # A plain tensor is strided, and is not a subclass such as a DTensor or a fake tensor.
    if isinstance(tensor, nn.Parameter) or tensor.dim() < 2 or not is_plain_tensor(tensor):
        return False
    rows = tensor.flatten(0, -2)
    is_about_half = 0.25 < calculate_density(rows) <= 0.5
    # MASK_2D_BEST makes this check the pattern along the columns as well as the rows.
    return is_about_half and satisfies_pattern(rows, NM(2, 4, MASK_2D_BEST), input_dim=1)
