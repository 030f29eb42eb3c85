import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from support import assert_same_state, pruned, snapshot
from tiny_models import logits, samples, tiny
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace
from transformers import PreTrainedTokenizerFast

import asp
from asp.hf import SparseAutoModel


@pytest.fixture
def dense(tmp_path):
    tiny("llama").save_pretrained(tmp_path / "dense")
    (tmp_path / "dense" / "tokenizer.json").write_text('{"a": 1}', encoding="utf-8-sig")
    (tmp_path / "dense" / "README.md").write_text("the model's")
    (tmp_path / "dense" / "pytorch_model.bin").write_text("the same weights again")
    return tmp_path / "dense"


def all_tensors(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ([], {}),
        (["--pattern", "1:4", "--algo", "MASK_2D_BEST"], {"n": 1, "algo": asp.MASK_2D_BEST}),
        (["--sparsity", "0.6"], {"sparsity": 0.6}),
    ],
)
def test_prune_equals_pruning_in_memory(run, dense, tmp_path, flags, options):
    flags = [*flags, "--method", "magnitude", "--exclude", "*.q_proj"]
    out = run("prune", dense, "--out", tmp_path / "x", *flags)
    assert "Pruned 12 of 15 layers" in out
    assert "('model.layers.0.self_attn.q_proj.weight', " in out and "k_proj" not in out
    model = tiny("llama")
    asp.set_excluded_layers(model, "*.q_proj")
    loaded = SparseAutoModel.from_pretrained(tmp_path / "x")
    assert torch.equal(logits(loaded), logits(pruned(model, **options)))
    assert json.loads((tmp_path / "x" / "tokenizer.json").read_text()) == {"a": 1}
    assert not (tmp_path / "x" / "pytorch_model.bin").exists()


def test_prune_names_the_weights_that_it_cannot_prune_and_lists_no_layers(run, tmp_path):
    tiny("vit").save_pretrained(tmp_path)
    out = run("prune", tmp_path, "--out", tmp_path / "x", "--method", "magnitude")
    assert out.startswith("Pruned ") and "position_embeddings" in out


@pytest.mark.parametrize("shard_size", ["1GB", "60KB"])
def test_compress_and_decompress_in_place(run, dense, shard_size):
    model = pruned(tiny("llama"))
    model.save_pretrained(dense)
    before, config = all_tensors(dense), json.loads((dense / "config.json").read_text())
    run("compress", dense, dense, "--max-shard-size", shard_size)
    assert sum(t.nbytes for t in all_tensors(dense).values()) < 0.6 * sum(
        t.nbytes for t in before.values()
    )
    loaded = SparseAutoModel.from_pretrained(dense)
    assert_same_state(loaded, snapshot(model))
    torch.testing.assert_close(asp.get_masks(loaded), asp.get_masks(model))

    run("decompress", dense, dense, "--max-shard-size", shard_size)
    torch.testing.assert_close(all_tensors(dense), before, rtol=0, atol=0)
    assert json.loads((dense / "config.json").read_text()) == config
    assert (dense / "pytorch_model.bin").exists()


@pytest.mark.parametrize("name", ["llama", "bert"])
def test_prune_calibrates_distills_and_evaluates(run, tmp_path, name):
    tiny(name).save_pretrained(tmp_path)
    words = Tokenizer(WordLevel({f"w{number}": number for number in range(96)}, unk_token="w0"))
    words.pre_tokenizer = Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0").save_pretrained(tmp_path)
    ids, text = torch.randint(1, 96, (8, 16)), tmp_path / "text.txt"
    text.write_text(
        "\n".join(" ".join(map("w{}".format, row)) for row in ids.tolist()), encoding="utf-16"
    )
    flags = ["--calibration", text, "--method", "sparsegpt", "--sequence-length", 16]
    flags += ["--eval", text, "--pattern", "2:4"]
    run("prune", tmp_path, "--out", tmp_path / "x", *flags)
    expected = pruned(
        tiny(name), method="sparsegpt", calibration=ids.split(1 if name == "llama" else 8)
    )
    torch.testing.assert_close(
        snapshot(SparseAutoModel.from_pretrained(tmp_path / "x")), snapshot(expected)
    )

    out = run("prune", tmp_path, "--out", tmp_path / "x", *flags, "--distill")
    assert "divergence" in out and ("Perplexity" in out) == (name == "llama")
    if name == "llama":
        models = (tiny(name), expected, SparseAutoModel.from_pretrained(tmp_path / "x"))
        figures = [f"{each(ids, labels=ids).loss.exp():.2f}" for each in models]
        assert "dense {}, pruned {}, distilled {}".format(*figures) in out


def test_pruning_onto_the_source_folder(run, dense):
    run("prune", dense, "--out", dense, "--method", "magnitude", "--overwrite")
    assert_same_state(SparseAutoModel.from_pretrained(dense), snapshot(pruned(tiny("llama"))))


def test_the_users_own_readme_stays(run, dense, tmp_path):
    (tmp_path / "README.md").write_text("mine")
    run("compress", dense, tmp_path)
    assert (tmp_path / "README.md").read_text() == "mine"


@pytest.mark.parametrize(("sample", "twin"), samples())
def test_other_writers_checkpoints_convert(run, tmp_path, sample, twin):
    run("compress", sample, tmp_path / "ours")
    for source in (sample, tmp_path / "ours"):
        run("decompress", source, tmp_path / "plain")
        plain, expected = all_tensors(tmp_path / "plain"), all_tensors(twin)
        torch.testing.assert_close({key: plain[key] for key in expected}, expected, rtol=0, atol=0)
        assert "sparsity_config" not in (tmp_path / "plain" / "config.json").read_text()


def test_inspect_reads_each_tensors_pattern(run, tmp_path):
    weight = torch.randn(256, 256)
    tensors = {
        "two four": weight * asp.create_mask(weight),
        "transposed": (weight * asp.create_mask(weight, 4, 8)).T.contiguous(),
        "only its corner": torch.cat([weight * asp.create_mask(weight), weight]),
        "dense\x1b[2J": weight,
    }
    save_file(tensors, tmp_path / "x.safetensors")
    run("compress", tmp_path / "x.safetensors", tmp_path / "small")
    report = json.loads(run("inspect", tmp_path / "small", "--json"))
    found = {
        row["name"]: (row["pattern"], row["density"], row["bytes"]) for row in report["tensors"]
    }
    assert found == {
        "two four": ("2:4", 0.5, 131072 + 8192 + 16),
        "transposed": ("4:8", 0.5, 131072 + 8192 + 16),
        "only its corner": ("unstructured", 0.75, 393216 + 16384 + 16),
        "dense\x1b[2J": ("dense", 1.0, 262144),
    }
    text = run("inspect", tmp_path / "small")
    assert "53.1%" in text and "\x1b" not in text


def test_bench_reports_each_contender(run, dense, monkeypatch):
    plain = torch.compile
    monkeypatch.setattr(torch, "compile", lambda model, **_: plain(model, backend="eager"))
    out = run("bench", dense, "--tokens", 4, "--seconds", 1)
    assert "pruned by magnitude" in out and "1x4 tokens" in out and out.count("x as fast") == 2


@pytest.mark.parametrize(
    "command", ["prune", "quantize", "inspect", "compress", "decompress", "bench"]
)
def test_damage_is_one_line(run, dense, tmp_path, command):
    os.truncate(dense / "model.safetensors", 20000)
    out = ["--out", tmp_path / "x"]
    rest = {"prune": out, "quantize": out, "inspect": [], "bench": []}
    error = run(command, dense, *rest.get(command, [tmp_path / "x"]), fails=True)
    assert "model.safetensors is truncated" in error
    assert not (tmp_path / "x").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--pattern", "4:2"], "'4:2' is not an N:M"),
        (["--sparsity", "60"], "sparsity=60.0 is out of range"),
        (["--sparsity", "0.5", "--pattern", "1:4"], "not allowed with"),
        (["--exclude", "q_proj"], "Did you mean '*.q_proj'?"),
        (["--distill"], "calibration needs a tokenizer"),
        (["--method", "magnitude", "--max-divergence", "1"], "needs a calibrated method"),
        (["--encoding", "cp1252"], "neither is given"),
        (["--calibration", "absent.txt"], "absent.txt"),
        (["--max-shard-size", "-1"], "max_shard_size"),
    ],
)
def test_bad_options_are_one_line(run, dense, tmp_path, flags, message):
    assert message in run("prune", dense, "--out", tmp_path / "x", *flags, fails=True)


def test_a_missing_folder_is_one_line(run, tmp_path):
    assert "no such file or folder" in run("inspect", tmp_path / "absent", fails=True)
    assert "neither model.safetensors nor" in run("inspect", tmp_path, fails=True)


def test_help_imports_no_torch():
    command = [sys.executable, "-X", "importtime", "-m", "asp", "prune", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--pattern" in done.stdout and "torch" not in done.stderr


def test_the_package_has_its_names_when_imported_before_torch():
    script = "import asp; asp.training.SemiSparseLinear; from asp import *; prune_model, asp.pack"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_files_are_inspected_and_converted_without_transformers(tmp_path):
    weight = torch.randn(64, 64)
    save_file({"weight": weight * asp.create_mask(weight)}, tmp_path / "x.safetensors")
    script = (
        "import sys; sys.modules['transformers'] = None; from asp.cli.main import main; "
        "commands = ('compress x.safetensors small', 'inspect small', 'decompress small plain'); "
        "sys.exit(any(main(command.split()) for command in commands))"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
