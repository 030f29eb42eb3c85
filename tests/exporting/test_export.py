"""`asp.export` and `asp.load_exported`. Each export compiles for some seconds, so few are made."""

import collections
import contextlib
import dataclasses
import errno
import functools
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import assert_same_state, mlp, pruned, rows, snapshot
from torch import nn
from torch.export import Dim
from uncompiled_export import uncompiled_export

import asp
from asp._compat import ahead_of_time
from asp._scratch import replacing, scratch_folder
from asp.exporting.capture import capture_call
from asp.exporting.example import Example, inference_clone
from asp.runtime import archive
from asp.runtime.structure import unflatten

Pair = collections.namedtuple("Pair", "first second")
MANIFEST = "model/extra/asp.json"


class Everything(nn.Module):
    """Every format, both products, a tied table, a dense head, and nested arguments."""

    def __init__(self):
        super().__init__()
        self.convolve = nn.Sequential(nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32), nn.ReLU())
        self.left, self.right, self.eight, self.tied = (nn.Linear(32, 64) for _ in range(4))
        self.unstructured, self.packed = nn.Linear(64, 512), nn.Linear(512, 2048)
        self.table, self.dropout = nn.Embedding(64, 32), nn.Dropout(0.5)
        self.table.weight = self.tied.weight
        self.head = nn.Linear(2048, 2048)

    def forward(self, image, extra, scale=1.0, unused=None):
        x = self.convolve(image).mean((2, 3)) + self.table(extra["ids"]).sum(1)
        x = self.left(x) * self.right(x) + self.eight(x + 1) + self.tied(x)
        y = self.head(self.packed(self.dropout(self.unstructured(x))))
        picked = y.gather(1, extra["places"][0]) + x[:, extra["places"][1]].sum()
        return {"y": y * scale, "more": [Pair(picked, None), ("text", image.shape[0])]}


def inputs(batch, tokens=3):
    places = [torch.randint(2048, (batch, 2)), torch.tensor([-64, 63])]
    return torch.randn(batch, 16, 5, 5), {
        "ids": torch.randint(64, (batch, tokens)),
        "places": places,
    }


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    torch.manual_seed(0)
    model, path = Everything(), tmp_path_factory.mktemp("export") / "new" / "model.pt2"
    asp.prune_model(model, layers=["convolve", "left", "right", "packed"])
    asp.prune_model(model, 8, 16, layers="eight")
    asp.prune_model(model, sparsity=0.8, layers="unstructured")
    asp.pack(model.packed)
    asp.quantize(model, layers=["left", "right", "eight", "tied"])
    before, summary = snapshot(model), rows(model)
    batch, example = Dim("batch", max=40), (*inputs(1), 2.0)
    extra = {"ids": {0: batch, 1: Dim.AUTO}, "places": [{0: batch}, None]}
    seed = torch.get_rng_state()
    asp.export(model, path, example, dynamic_shapes=({0: batch}, extra, None))
    assert_same_state(model, before)
    assert model.training and rows(model) == summary and torch.equal(torch.get_rng_state(), seed)
    return model.eval(), path, asp.load_exported(path)


@pytest.mark.parametrize(("batch", "tokens"), [(1, 1), (2, 3), (40, 7)])
@torch.no_grad()
def test_it_gives_the_models_output_in_its_structure(exported, batch, tokens):
    (model, _, served), (image, extra) = exported, inputs(batch, tokens)
    image = image.contiguous(memory_format=torch.channels_last)
    expected = model(image, extra, 2.0)
    for actual in (served(image, extra, 2.0), served(extra=extra, image=image, unused=None)):
        assert list(actual) == ["y", "more"] and actual["more"][1] == ("text", batch)
        assert type(actual["more"]) is list and actual["more"][0].second is None
        torch.testing.assert_close(actual["y"], expected["y"], atol=5e-3, rtol=0)
        torch.testing.assert_close(
            actual["more"][0].first, expected["more"][0].first, atol=0.1, rtol=0
        )


def test_the_kernels_are_called_from_cpp_and_no_dense_copy_is_stored(exported):
    model, path, served = exported
    with torch.profiler.profile() as profile:
        served(*inputs(2))
    names = {event.name for event in profile.events()}
    assert not [each for each in names if "asp" in each or "mm" in each or "conv" in each]
    held = sum(each.nbytes for each in {*model.parameters(), *model.buffers()})
    assert path.stat().st_size < held + 1e6 < held + model.packed.weight.numel() * 4


def test_threads_call_one_model(exported):
    batches, served = [inputs(size) for size in range(1, 13)], exported[2]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda each: served(*each)["y"], batches))
    for result, each in zip(results, batches, strict=True):
        torch.testing.assert_close(result, served(*each)["y"])


@torch.no_grad()
def test_a_sum_takes_more_terms_than_the_example_suggests(exported, loader):
    """Inductor picks its loop by whether a sum has over 4096 terms. The model sums over tokens."""
    (model, _, served), (image, extra) = exported, inputs(2, 5000)
    actual, expected = served(image, extra)["y"], model(image, extra, 2.0)["y"]
    assert (actual - expected).norm() < 0.01 * expected.norm()
    assert torch.equal(loader.run([image, extra["ids"], *extra["places"]])[0], actual)


def test_a_size_that_inductor_assumes_while_generating_loops_is_checked(tmp_path, monkeypatch):
    monkeypatch.setattr(ahead_of_time, "_sums_of_any_length", contextlib.nullcontext)
    model, path = Function(lambda x: x.sum(0)), tmp_path / "model.pt2"
    asp.export(model, path, torch.ones(8, 3), dynamic_shapes=({0: Dim.AUTO},))
    with pytest.raises(ValueError, match=r"x.shape\[0\] must be at most 4096"):
        asp.load_exported(path)(torch.ones(4097, 3))


def with_extra(**changes):
    image, extra = inputs(2)
    return image, {**extra, **changes}


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        (inputs(2)[:1], TypeError, "needs 'extra'"),
        ((*inputs(2), 2.0, None, 1), TypeError, "too many"),
        ((*inputs(2), 2.0, 1), TypeError, "without 'unused'"),
        ((*inputs(2), 3.0), ValueError, "scale was fixed to 2.0"),
        (inputs(41), ValueError, r"image.shape\[0\] must be at most 40"),
        (inputs(0), ValueError, "at least 1"),
        ((inputs(3)[0], inputs(2)[1]), ValueError, r"extra\['ids'\] must have shape \[3, 3\]"),
        ((torch.ones(2, 16, 6, 5), inputs(2)[1]), ValueError, r"shape \[2, 16, 5, 5\]"),
        ((torch.ones(16, 5, 5), inputs(2)[1]), ValueError, "4 dimensions"),
        ((inputs(2)[0].double(), inputs(2)[1]), TypeError, "float32"),
        ((inputs(2)[0].to("meta"), inputs(2)[1]), ValueError, "CPU"),
        ((inputs(2)[0].numpy(), inputs(2)[1]), TypeError, "must be a tensor"),
        (with_extra(more=1), TypeError, "keys"),
        (with_extra(places=[]), TypeError, "sequence of 2"),
        (with_extra(ids=torch.full((2, 3), 64)), IndexError, "out of range"),
        (with_extra(ids=torch.full((2, 3), -1)), IndexError, "out of range"),
        (with_extra(places=[torch.full((2, 2), 2048), torch.arange(2)]), IndexError, "range"),
        (with_extra(places=[torch.full((2, 2), 0), torch.tensor([0, -65])]), IndexError, "range"),
    ],
)
def test_bad_input_raises(exported, arguments, error, cause):
    with pytest.raises(error, match=cause):
        exported[2](*arguments)


@pytest.mark.parametrize(
    ("index", "change"),
    [
        (0, lambda image: image.double()),
        (0, lambda image: image.contiguous(memory_format=torch.channels_last)),
        (0, lambda image: image.repeat(1, 1, 1, 2)),
        (0, lambda image: image[0]),
        (1, lambda ids: ids.int()),
        (1, lambda ids: ids.T.contiguous().T),
        (1, lambda ids: ids[:1]),
        (1, lambda ids: ids[:, :0]),
    ],
)
def test_libtorchs_loader_refuses_an_input_that_it_would_misread(exported, loader, index, change):
    image, extra = inputs(2)
    tensors = [image, extra["ids"], *extra["places"]]
    assert torch.equal(loader.run(tensors)[0], exported[2](image, extra)["y"])
    tensors[index] = change(tensors[index])
    with pytest.raises(RuntimeError):
        loader.run(tensors)


@pytest.fixture(scope="module")
def loader(exported):
    return torch._C._aoti.AOTIModelPackageLoader(str(exported[1]), "model", False, 1, -1)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_loading_again_keeps_no_more_files_mapped_and_none_holds_weights(exported):
    def mapped():
        lines = Path("/proc/self/maps").read_text().splitlines()
        return [line for line in lines if "asp-scratch" in line]

    before = mapped()
    for _ in range(3):
        asp.load_exported(exported[1])(*inputs(1))
    assert before and mapped() == before and not any("blob" in line for line in before)
    with zipfile.ZipFile(exported[1]) as file:
        sizes = {Path(member.filename).suffix: member.file_size for member in file.infolist()}
    assert sizes[".blob"] > exported[0].head.weight.nbytes > 10 * sizes[".so"]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_forked_during_another_threads_call_can_call(exported, request):
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(1)  # A child cannot use its parent's OpenMP threads, in any torch code.
    is_calling = threading.Event()

    def call():
        with ahead_of_time._call_lock():
            is_calling.set()
            for _ in range(20):
                exported[2](*inputs(40))

    (thread := threading.Thread(target=call)).start()
    is_calling.wait()
    if not (child := os.fork()):
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL), signal.alarm(60)
            exported[2](*inputs(1)), os._exit(0)
        finally:
            os._exit(1)
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


def rewritten(source, target, changes):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w") as new:
        for name in old.namelist():
            data = old.read(name)
            new.writestr(name, json.dumps(json.loads(data) | changes) if name == MANIFEST else data)


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        ({"torch": "2.0.1"}, "torch 2.0.1"),
        ({"kernel_interface": 0}, "kernel interface 0"),
        ({"version": 99}, "export format 99"),
        ({"platform": "linux sparc"}, "sparc"),
        ({"instructions": ["avx4096"]}, "instruction set with avx4096"),
        (lambda data: data[: len(data) // 2], "cut short"),
        (lambda data: data[:-1], "cut short"),
        (lambda data: b"", "cut short"),
        (lambda data: data[:9999] + bytes([data[9999] ^ 1]) + data[10000:], "damaged"),
        (lambda data: data.replace(b"asp.json", b"any.json"), "not written by asp.export"),
    ],
)
def test_a_file_is_refused_before_its_code_runs(exported, damage, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "open_library", lambda *_: pytest.fail("it was opened"))
    if callable(damage):
        (tmp_path / "bad.pt2").write_bytes(damage(exported[1].read_bytes()))
    else:
        rewritten(exported[1], tmp_path / "bad.pt2", damage)
    with pytest.raises(ValueError, match=f"{cause}.*Export the model again"):
        asp.load_exported(tmp_path / "bad.pt2")


def test_loading_needs_no_compiler_and_leaves_no_files(exported, tmp_path):
    torch.save((given := inputs(2), exported[2](*given)["y"]), tmp_path / "case.pt")
    program = f"""
import sys, torch, asp
given, expected = torch.load("case.pt")
torch.testing.assert_close(asp.load_exported({str(exported[1])!r})(*given)["y"], expected)
assert not {{"transformers", "torch._inductor"}} & set(sys.modules)
"""
    environment = {**os.environ, "PATH": "", "TMPDIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment, check=True)
    assert [each.name for each in tmp_path.iterdir()] == ["case.pt"]


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    ("function", "taken", "refused"),
    [
        (lambda x: x.t().contiguous().sum(1), [1, 2, 9], [0]),
        (lambda x: x + 1 if x.shape[0] > 1 else x - 1, [2, 9], [1]),
        (lambda x: x + 1 if x.shape[0] < 20 else x - 1, [1, 19], [20]),
        (lambda x: x + 1 if x.shape[0] % 4 == 0 else x - 1, [4, 12], [1, 6]),
    ],
)
@torch.no_grad()
def test_sizes_at_which_the_model_takes_another_branch_are_refused(
    function, taken, refused, tmp_path
):
    model = Function(function)
    captured = capture_call(model, Example.from_inputs(model, torch.ones(8, 3)), ({0: Dim.AUTO},))
    served = uncompiled_export(captured, tmp_path)
    for size in taken:
        x = torch.randn(size, 3)
        torch.testing.assert_close(served(x), model(x))
    for size in refused:
        with pytest.raises(ValueError, match=r"x.shape\[0\]"):
            served(torch.ones(size, 3))


@torch.no_grad()
def test_a_pruned_layer_without_a_kernel_warns():
    model = inference_clone(
        pruned(nn.Sequential(nn.Conv2d(16, 16, 1, groups=2), nn.Conv2d(16, 16, 1)))
    )
    with pytest.warns(UserWarning, match="1 pruned weight.*0.weight.*grouped"):
        captured = capture_call(model, Example.from_inputs(model, torch.ones(1, 16, 2, 2)), None)
    assert [name for name in captured.module.state_dict() if "weight" in name] == ["0.weight"]


@pytest.mark.parametrize(
    ("model", "options", "cause"),
    [
        (mlp(), {}, "needs example_inputs"),
        (mlp(), {"max_length": 8}, "causal language models"),
        (mlp(), {"max_length": "8"}, "whole number"),
        (mlp(), {"example_inputs": torch.ones(2, 3)}, "fails on example_inputs"),
        (mlp().to("meta"), {"example_inputs": torch.ones(2, 16)}, "not loaded"),
        (
            Function(lambda x: x if x.sum() > 0 else -x),
            {"example_inputs": torch.ones(2)},
            "data-dependent.*asp.compile",
        ),
        (Function(lambda x: {x}), {"example_inputs": torch.ones(2)}, "set"),
    ],
)
def test_a_failed_export_names_its_cause_and_keeps_the_earlier_file(
    model, options, cause, tmp_path
):
    (path := tmp_path / "model.pt2").write_text("earlier")
    with pytest.raises(ValueError, match=cause):
        asp.export(model, path, **options)
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "earlier"


def test_an_interrupt_while_writing_keeps_the_earlier_file(tmp_path):
    (path := tmp_path / "model.pt2").write_text("earlier")
    with pytest.raises(KeyboardInterrupt), replacing(path) as draft:
        draft.write_text("half")
        assert path.read_text() == "earlier"  # as a kill would leave it
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "earlier"


def test_a_killed_exports_draft_is_removed_and_a_running_ones_is_not(tmp_path):
    (abandoned := tmp_path / f".asp-scratch-{'0' * 32}").mkdir()
    (abandoned / "draft").write_text("half")
    (users := tmp_path / ".asp-scratch-notes").mkdir()
    with scratch_folder(tmp_path) as running:
        with replacing(tmp_path / "model.pt2") as draft:
            draft.write_text("whole")
        assert running.exists()
    assert set(tmp_path.iterdir()) == {users, tmp_path / "model.pt2"}


def test_a_full_disk_is_named_as_the_cause(tmp_path, monkeypatch):
    def compile_ahead(*_):
        raise RuntimeError("C++ compile error\n\nOutput:\nfatal error: No space left on device")

    monkeypatch.setattr("asp.exporting.export.compile_ahead", compile_ahead)
    with pytest.raises(OSError, match="No space left on device while compiling") as caught:
        asp.export(nn.Linear(8, 8), tmp_path / "model.pt2", torch.ones(2, 8))
    assert caught.value.errno == errno.ENOSPC
    usage = shutil.disk_usage(tmp_path)._replace(free=100)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(OSError, match="needs at least"):
        asp.export(nn.Linear(8, 8), tmp_path / "model.pt2", torch.ones(2, 8))
    assert not list(tmp_path.iterdir())


@dataclasses.dataclass
class Optional:
    before: object
    value: torch.Tensor


torch.export.register_dataclass(Optional, serialized_type_name="test_export.Optional")


@torch.no_grad()
def test_none_may_stand_in_a_dataclass_or_beside_it():
    model = Function(lambda x: (None, Optional(None, x[1].value + 1)))
    given = ((None, Optional(None, torch.ones(2))),)
    captured = capture_call(model, Example.from_inputs(model, given), None)
    nothing, result = unflatten(captured.manifest["output"], captured.module(torch.zeros(2)))
    assert nothing is None and result.before is None and result.value.tolist() == [1, 1]
