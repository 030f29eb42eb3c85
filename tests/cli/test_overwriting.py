"""No command destroys a file that it did not write, and none leaves an old model's file behind."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from tiny_models import byte_tokenizer, tiny

WRITERS = {
    "prune": ["--method", "magnitude", "--samples", 1, "--sequence-length", 8, "--out"],
    "quantize": ["--samples", 1, "--sequence-length", 8, "--out"],
    "compress": [],
    "decompress": [],
}


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file())
    return {file.relative_to(folder).as_posix(): file.read_bytes() for file in files}


@pytest.fixture
def bert(tmp_path):
    tiny("bert").save_pretrained(tmp_path / "bert")
    (tmp_path / "bert" / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n")
    (tmp_path / "bert" / "README.md").write_text("BERT's card")
    return tmp_path / "bert"


@pytest.fixture
def chat(tmp_path):
    tiny("llama").save_pretrained(tmp_path / "chat", max_shard_size="100KB")
    byte_tokenizer().save_pretrained(tmp_path / "chat")
    (tmp_path / "chat" / "README.md").write_text("Llama's card")
    return tmp_path / "chat"


@pytest.mark.parametrize("command", WRITERS)
def test_another_model_is_replaced_only_on_request_and_then_whole(
    run, bert, chat, tmp_path, command
):
    (chat / "tokenizer.py").write_text("the user's script")
    before = contents(chat)
    assert "--overwrite" in run(command, bert, *WRITERS[command], chat, fails=True)
    assert contents(chat) == before

    run(command, bert, *WRITERS[command], chat, "--overwrite")
    kept = {name: before[name] for name in ("tokenizer.py", "README.md")}
    after = contents(chat)
    assert after.keys() == {*contents(bert), *kept, ".asp-files.json"}
    assert kept.items() <= after.items()


@pytest.mark.parametrize(
    "name", ["config.json", "notes.txt", "chat_template.jinja", "modules.json"]
)
def test_a_file_that_would_be_replaced_or_loaded_is_named(run, bert, tmp_path, name):
    (bert / "notes.txt").write_text("the model's")
    (project := tmp_path / "project").mkdir()
    (project / name).write_text("mine")
    assert name in run("compress", bert, project, fails=True)
    assert contents(project) == {name: b"mine"}


def test_an_earlier_result_is_replaced_whole_but_for_the_users_additions(run, bert, chat, tmp_path):
    (chat / "additional_chat_templates").mkdir()
    (chat / "additional_chat_templates" / "tools.jinja").write_text("tools")
    run("compress", chat, tmp_path / "out", "--max-shard-size", "100KB")
    (tmp_path / "out" / "results.csv").write_text("mine")
    run("compress", bert, tmp_path / "out")
    run("compress", bert, tmp_path / "fresh")
    after, fresh = contents(tmp_path / "out"), contents(tmp_path / "fresh")
    assert after.keys() == {*fresh, "results.csv"}
    assert after["README.md"] == b"BERT's card" and after["results.csv"] == b"mine"
    assert not (tmp_path / "out" / "additional_chat_templates").exists()


def test_an_earlier_result_that_the_user_trained_on_is_protected(run, bert, tmp_path):
    run("decompress", bert, tmp_path / "out")
    tiny("bert", seed=1).save_pretrained(tmp_path / "out")
    assert "model.safetensors" in run("decompress", bert, tmp_path / "out", fails=True)


@pytest.mark.parametrize("command", ["prune", "quantize"])
def test_a_lossy_result_does_not_replace_its_source_even_if_asp_wrote_that(
    run, bert, tmp_path, command
):
    run("compress", bert, tmp_path / "out")
    (tmp_path / "link").symlink_to(tmp_path / "out")
    before = contents(tmp_path / "out")
    error = run(command, tmp_path / "out", *WRITERS[command], tmp_path / "link", fails=True)
    assert "holds the source model" in error and contents(tmp_path / "out") == before


def test_int8_is_not_decompressed_over_itself(run, bert, tmp_path):
    run("quantize", bert, "--out", tmp_path / "out")
    assert "--overwrite" in run("decompress", tmp_path / "out", tmp_path / "out", fails=True)


def test_converting_in_place_does_not_change_who_owns_the_folder(run, bert, chat, tmp_path):
    run("compress", bert, bert)
    run("compress", chat, bert, fails=True)
    run("compress", bert, tmp_path / "out")
    run("decompress", tmp_path / "out", tmp_path / "out")
    run("compress", chat, tmp_path / "out")


def test_converting_in_place_spares_a_second_checkpoint_in_the_folder(run, bert):
    save_file({"x": torch.ones(2)}, bert / "model-00001-of-00001.safetensors")
    assert "model-00001-of-00001.safetensors" in run("compress", bert, bert, fails=True)


def test_a_module_with_its_own_weights_is_no_second_checkpoint(run, bert, tmp_path):
    (bert / "2_Dense").mkdir()
    save_file({"x": torch.ones(2)}, bert / "2_Dense" / "model.safetensors")
    (bert / "modules.json").write_text("[]")
    run("compress", bert, bert)

    (bert / "model.safetensors").unlink()
    (bert / "config.json").rename(bert / "adapter_config.json")
    assert "not merged" in run("compress", bert, tmp_path / "out", fails=True)


def test_a_pipelines_subfolders_are_protected_and_replaced_too(run, bert, tmp_path):
    pipeline, out = tmp_path / "pipeline", tmp_path / "out"
    shutil.copytree(bert, pipeline / "text_encoder")
    (pipeline / "model_index.json").write_text("{}")
    shutil.copytree(bert, out / "text_encoder")
    assert "text_encoder" in run("compress", pipeline, out, fails=True)
    shutil.rmtree(out)
    run("compress", pipeline, out)
    assert "holds the source model" in run("compress", out / "text_encoder", out, fails=True)
    run("compress", bert, out)
    assert contents(out).keys() == {*contents(bert), ".asp-files.json"}


def test_a_failed_run_leaves_the_earlier_result_whole(run, bert, chat, tmp_path, monkeypatch):
    run("compress", chat, tmp_path / "out")
    before = contents(tmp_path / "out")
    monkeypatch.setattr("asp.checkpoint.writer.Writer.finish", lambda _: 1 / 0)
    run("compress", bert, tmp_path / "out", fails=True)
    assert contents(tmp_path / "out") == before


def test_a_version_1_record_is_honoured(run, bert, tmp_path):
    shutil.copytree(Path(__file__).parent / "golden" / "record-v1", tmp_path / "out")
    run("compress", bert, tmp_path / "out")
    assert not (tmp_path / "out" / "chat_template.jinja").exists()


def test_a_record_cannot_claim_a_file_outside_its_folder(run, bert, tmp_path):
    run("compress", bert, tmp_path / "out")
    path = tmp_path / "out" / ".asp-files.json"
    record = json.loads(path.read_text())
    record["files"]["../bert/vocab.txt"] = record["files"]["vocab.txt"]
    path.write_text(json.dumps(record))
    run("compress", bert, tmp_path / "out")
    assert (bert / "vocab.txt").exists()


def test_export_replaces_no_file_but_an_export(run, bert):
    before = contents(bert)
    assert "--overwrite" in run("export", bert, "--out", bert / "model.safetensors", fails=True)
    assert contents(bert) == before
