"""Times compressing and decompressing a checkpoint, and the cost of checksums when loading."""

from __future__ import annotations

import functools
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

import asp
from asp.checkpoint.reader import Checkpoint
from asp.hf import SparseAutoModel
from benchmarks import models
from benchmarks.layers import SHAPES
from benchmarks.timing import Result, Settings, race

PEER = "compressed-tensors==0.14.0.1"


def _peer_classes(folder: Path) -> tuple[type, type]:
    """Import the peer from a separate install, because it pins an older transformers."""
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--target", folder, PEER]
    subprocess.run(install, check=True, capture_output=True)
    sys.path.insert(0, str(folder))
    from compressed_tensors.compressors import BitmaskTensor, Sparse24BitMaskTensor

    return Sparse24BitMaskTensor, BitmaskTensor


def _case(
    settings: Settings, peer: type, model: nn.Module, case: str, folder: Path
) -> list[Result]:
    weights, ours, theirs = model.state_dict(), folder / "ours", folder / "theirs.safetensors"

    def our_save() -> None:
        shutil.rmtree(ours, ignore_errors=True)  # Replacing files would wait for the disk.
        asp.save_compressed(model, ours)

    def their_save() -> None:
        theirs.unlink(missing_ok=True)
        parts = (
            peer.from_dense(each).dict(name_prefix=name.removesuffix(".weight"))
            for name, each in weights.items()
        )
        save_file({key: tensor for each in parts for key, tensor in each.items()}, theirs)

    def our_read() -> dict[str, Tensor]:
        return {name: each.read() for name, each in Checkpoint(ours).tensors.items()}

    def their_read() -> dict[str, Tensor]:
        fields: dict[str, dict[str, Tensor]] = {}
        for key, tensor in load_file(theirs).items():
            fields.setdefault(key.rpartition(".")[0], {})[key.rpartition(".")[2]] = tensor
        build = getattr(peer, "from_compressed_data", peer)
        return {f"{name}.weight": build(**each).decompress() for name, each in fields.items()}

    saving = race({"asp": our_save, PEER: their_save}, settings.seconds)
    for read in (our_read, their_read):
        torch.testing.assert_close(read(), dict(weights), rtol=0, atol=0)
    reading = race({"asp": our_read, PEER: their_read}, settings.seconds)
    share = (ours / "model.safetensors").stat().st_size / sum(
        each.nbytes for each in weights.values()
    )
    return [
        Result("compress", case, saving, note=f"{share:.2%} of dense"),
        Result("decompress", case, reading),
    ]


def checkpoints(settings: Settings) -> Iterator[Result]:
    with tempfile.TemporaryDirectory() as scratch:
        two_four, general = _peer_classes(Path(scratch, "peer"))
        for name, dtype, peer, pattern in [
            ("2:4 bfloat16", torch.bfloat16, two_four, {}),
            ("2:4 float32", torch.float32, two_four, {}),
            ("60% unstructured float16", torch.float16, general, {"sparsity": 0.6}),
        ]:
            model = nn.ModuleList(nn.Linear(*shape, bias=False) for shape in SHAPES[:5]).to(dtype)
            asp.prune_model(model, **pattern)
            yield from _case(settings, peer, model, name, Path(scratch))


def checksums(settings: Settings) -> Iterator[Result]:
    """Load a file from the page cache, where the extra pass for checksums matters most."""
    model = models.pruned(hf.AutoModelForCausalLM, models.SMOLLM)
    unchecked = mock.patch("asp.checkpoint.checksums.verify")
    with tempfile.TemporaryDirectory() as folder:
        asp.save_compressed(model, folder)
        for name, load in [
            ("load_compressed", functools.partial(asp.load_compressed, model, folder)),
            ("SparseAutoModel", functools.partial(SparseAutoModel.from_pretrained, folder)),
        ]:
            runs = {"asp": load, "without checksums": unchecked(lambda _, load=load: load())}
            yield Result("SmolLM2, 2:4 float32", name, race(runs, settings.seconds), is_cost=True)
