"""One test for each private API that asp leans on, so that a library's change shows here first.

cusparselt.py is in tests/backends/test_cuda.py, pickles.py in tests/pickles, and distributed.py in
tests/distributed/ranks_training.py, as each needs more than a call. peft_hooks.py is in
tests/integrations/test_lora.py, and `stepping_optimizers` in tests/optim/test_undecorated.py.
"""

import ctypes
import re
import types
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed.checkpoint.state_dict as dcp
from support import mlp
from tiny_models import tiny
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import asp
from asp._compat import dynamo, library, modules, optimizers, tensors
from asp._compat import peft as lora
from asp._compat import transformers as hf

aten = torch.ops.aten


def test_no_private_name_of_a_library_is_used_elsewhere():
    private = re.compile(r"\b(torch|transformers|peft|safetensors)(\.\w+)*\._[A-Za-z]")
    sources = (
        path for path in Path(asp.__file__).parent.rglob("*.py") if "_compat" not in path.parts
    )
    assert [path.name for path in sources if private.search(path.read_text())] == []


def test_a_mark_survives_reads_goes_with_a_write_and_moves_nothing():
    weight = torch.randn(64, 64)
    address = weight.data_ptr()
    assert tensors.mark(weight)
    torch.nn.functional.linear(weight, weight).sum()
    assert tensors.is_marked(weight)
    weight.data[3, 5] = 0
    assert not tensors.is_marked(weight) and weight.data_ptr() == address
    assert not tensors.mark(torch.frombuffer(bytearray(8), dtype=torch.float32))


def test_counters_and_aliases():
    weight = torch.ones(4)
    assert (tensors.write_count(weight), tensors.write_count(weight.add_(1))) == (0, 1)
    with torch.inference_mode():
        assert tensors.write_count(torch.ones(4)) == -1
    assert not tensors.has_aliases(weight)
    array = weight.numpy()
    assert tensors.has_aliases(weight) and not weight.untyped_storage().resizable()
    del array
    assert not tensors.has_aliases(weight)


def test_views_and_dlpack_capsules_count_as_native_references():
    weight = nn.Parameter(torch.ones(4))
    alias, loss = weight.detach(), weight.sum()  # the loss holds only the gradient accumulator
    assert (tensors.alias_count(weight), tensors.native_references(weight)) == (1, 0)
    view, capsule = weight[1:], alias.__dlpack__()
    assert tensors.base_of(view) is weight and tensors.base_of(alias) is None
    assert (tensors.native_references(weight), tensors.native_references(alias)) == (1, 1)
    del capsule, loss
    assert tensors.native_references(alias) == 0


def test_a_guarded_call_is_a_constant_that_recompiles_when_it_changes():
    def is_on(module):
        return module.is_on

    @torch.compile(backend="eager", fullgraph=True)
    def function(x):
        return x + 1 if dynamo.guarded_call(is_on, switch) else x - 1

    switch = types.new_class("Switch")()
    for switch.is_on in (True, False, True):
        assert function(torch.zeros(())) == (1 if switch.is_on else -1)


def test_a_function_that_is_never_traced_runs_eagerly():
    untraced = dynamo.never_traced(lambda: torch.compiler.is_dynamo_compiling())
    assert torch.compile(lambda x: x + untraced(), backend="eager")(torch.zeros(())) == 0


def test_a_tensor_without_storage_and_trees():
    class Hollow(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *_: 7)

    hollow = tensors.without_storage(Hollow, (2, 3), torch.ones(1).half())
    assert (hollow.shape, hollow.dtype) == ((2, 3), torch.float16)
    assert tensors.tree_leaves(tensors.tree_map_only(int, str, {"a": [1, 2.0]})) == ["1", 2.0]


def test_a_subclass_can_be_passed_over():
    class Loud(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *_):
            return "called"

    loud = torch.ones(2).as_subclass(Loud)
    with tensors.without_subclass_functions():
        assert loud.sum() == 2
    assert loud.sum() == "called"


def test_schemas():
    assert library.is_op(aten.add.out) and not library.is_op(aten.add)
    assert [library.op_namespace(op) for op in (aten.add, aten.add.out, torch.add)] == [
        "aten",
        "aten",
        None,
    ]
    assert library.is_higher_order(torch.ops.higher_order.cond)
    assert list(library.argument_types(aten.add.out)) == ["self", "other", "alpha", "out"]
    assert library.bound_arguments(aten.add.Tensor, "ab", {}) == {
        "self": "a",
        "other": "b",
        "alpha": 1,
    }
    assert list(library.written_arguments(aten.add.out, "ab", {"out": "c"})) == ["c"]
    assert library.count_results(aten.add.out) == 1
    assert library.count_results(aten._foreach_add_.Scalar) == 0


def test_torchs_libraries():
    assert ctypes.CDLL(None, handle=library.libtorch()).torch_library_impl
    is_tagged = any(
        tag.value == library.out_tag() for tag in torch.ops.asp.unpacked.two_four_out.tags
    )
    assert is_tagged == hasattr(torch.Tag, "out")


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_onednns_linear():
    x, weight = torch.randn(3, 8), torch.randn(5, 8)
    torch.testing.assert_close(library.onednn_linear(x, weight), x @ weight.T)


def test_a_modules_own_dicts():
    norm = nn.BatchNorm1d(2, affine=False)
    model = nn.Sequential(norm, norm)
    assert modules.parameters_in(norm) == {"weight": None, "bias": None}
    assert modules.buffers_in(norm)["running_mean"] is norm.running_mean
    assert list(modules.children_in(model).values()) == [norm, norm]
    assert modules.forward_hooks(norm)[norm.register_forward_hook(print).id] is print
    assert modules.forward_pre_hooks(norm)[norm.register_forward_pre_hook(print).id] is print
    wrappers = (torch.compile(model), checkpoint_wrapper(model))
    assert tuple(next(iter(modules.children_in(outer))) for outer in wrappers) == modules.WRAPPED
    modules.copy_versions(norm.state_dict(), rest := type(norm.state_dict())())
    assert rest._metadata[""]["version"] == 2


def test_a_compiled_call_can_be_dropped():
    model, graphs = mlp(), []
    model.forward = lambda x: x + 1
    model.compile(backend=lambda graph, _: graphs.append(graph) or graph)
    modules.drop_compiled_call(model)
    model(torch.ones(16))
    assert graphs == []


def test_convolutions():
    class Own(nn.Conv2d):
        def _conv_forward(self, *arguments):
            pass

    layer, x = nn.Conv2d(2, 2, 3, padding=(1, 2), padding_mode="reflect"), torch.randn(2, 5, 5)
    assert list(modules.explicit_padding(layer)) == [2, 2, 1, 1]
    assert torch.equal(modules.convolve_with(layer, x, layer.weight, layer.bias), layer(x))
    assert modules.inherits_conv_forward(layer, nn.Conv2d)
    assert not modules.inherits_conv_forward(Own(2, 2, 1), nn.Conv2d)


@pytest.mark.filterwarnings("error")
def test_optimizers_and_schedulers():
    optimizer, order = torch.optim.SGD(mlp().parameters()), []
    optimizer.register_step_post_hook(lambda *_: order.append("theirs"))
    optimizers.prepend_step_post_hook(optimizer, lambda *_: order.append("ours"))
    optimizer.step()
    assert order == ["ours", "theirs"] and optimizers.takes_hooks(optimizer)
    assert not optimizers.is_schedulers_step(optimizer.step)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    assert optimizers.is_schedulers_step(optimizer.step)
    optimizer.step = lambda: None
    optimizers.mark_as_schedulers_step(optimizer.step)
    optimizers.tell_scheduler_of_step(optimizer)
    scheduler.step()  # It warns unless both calls above had an effect.


def test_trainers_wrappers():
    from accelerate import Accelerator
    from lightning.pytorch.core.optimizer import LightningOptimizer

    optimizer = torch.optim.SGD(mlp().parameters())
    for wrapper in (Accelerator(cpu=True).prepare(optimizer), LightningOptimizer(optimizer)):
        assert optimizers.wrapped_optimizer(wrapper) is optimizer
    assert optimizers.wrapped_optimizer(optimizer) is None


def test_distributed_checkpoints_own_step_is_told_apart():
    model, seen = mlp(), []
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.register_step_pre_hook(
        lambda *_: seen.append(optimizers.is_called_by_distributed_checkpoint())
    )
    dcp.get_optimizer_state_dict(model, optimizer)
    optimizer.step()
    assert seen == [True, False]


def test_dynamo_takes_a_guard_a_new_input_and_sizes():
    answers, formulas = [], []

    def backend(module, inputs):
        dynamo.detach_graph(module)
        size, x = module.graph.find_nodes(op="placeholder")
        symbol = dynamo.example_value(size)
        formulas.append((dynamo.size_hint(symbol), dynamo.size_formula(symbol * 2, [symbol])([7])))
        assert not dynamo.is_under_torch_func(dynamo.example_value(x))
        with module.graph.inserting_after(x):
            dynamo.describe_input(module.graph.placeholder("new"), extra := torch.ones(9), True)
        module.recompile()
        dynamo.add_guard([x], lambda x: answers.pop() if answers else True, "a test")
        compiled = dynamo.compile_with("aot_eager", module, [*inputs, extra])
        return lambda *args: compiled(*args, extra)

    compiled = torch.compile(lambda x: x + 1, backend=backend, dynamic=True)
    assert compiled(torch.ones(3)).sum() + compiled(torch.ones(4)).sum() == 14
    answers.append(False)
    compiled(torch.ones(5))
    assert formulas == [(3, 14), (5, 14)]


def test_dynamo_counts_its_limit_and_lends_its_compiler():
    before, compilers, graphs = dynamo.recompile_limit_hits(), [], []
    with torch._dynamo.config.patch(accumulated_recompile_limit=1):
        compiled = torch.compile(lambda x: x + 1, backend="eager")
        compiled(torch.ones(2)), compiled(torch.ones(2, 2))
    assert dynamo.recompile_limit_hits() == before + 1

    note = torch.compiler.disable(
        lambda: compilers.append(dynamo.current_compiler()), recursive=False
    )
    torch.compile(lambda: note(), backend=lambda graph, _: graphs.append(graph) or graph)()
    dynamo.call_under(compilers[0], lambda x: x * 2, torch.ones(2))
    assert len(graphs) == 1 and dynamo.current_compiler() is None
    assert dynamo.inductor_finds_cpp_compiler()


def test_transformers_keys_and_files(tmp_path):
    model = tiny("gpt2")
    state = model.state_dict()
    assert hf.renamed_keys(model, state, ["wte.weight"]) == {"wte.weight": "transformer.wte.weight"}
    assert set(state) - set(hf.as_saved(model, state, type(None))) == {"lm_head.weight"}
    assert not hf.unsaved_keys(model)
    assert type(hf.from_config(type(model), model.config)) is type(model)
    assert hf.fetch_file(str(tmp_path), "tokenizer.json", {}) is None


def test_pefts_variants():
    model = peft.get_peft_model(mlp(), peft.LoraConfig(target_modules=["0"], use_dora=True))
    (layer,) = (module for module in model.modules() if isinstance(module, lora.Linear))
    assert isinstance(lora.variants_of(layer)["default"], lora.LoraVariant)
