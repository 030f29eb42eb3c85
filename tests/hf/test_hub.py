"""Models by their hub names."""

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import filter_repo_objects, logging

from asp.hf import hub


@pytest.mark.models
def test_a_sentence_transformer_downloads_whole_and_without_a_complaint(
    tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(logging.get_logger(), "propagate", True)
    folder = hub.download("sentence-transformers/all-MiniLM-L6-v2", with_pickles=True)
    assert (folder / "1_Pooling/config.json").is_file() and (folder / "model.safetensors").is_file()
    assert folder.is_relative_to(tmp_path) and not list(folder.rglob("*.bin"))
    assert "No files matched" not in caplog.text


@pytest.mark.parametrize(
    ("wanted", "unwanted"),
    [
        (["config.json", "model.safetensors"], ["pytorch_model.bin", "model.fp16.safetensors"]),
        (["config.json", "pytorch_model.bin"], ["tf_model.h5", "onnx/config.json"]),
        (["adapter_config.json", "adapter_model.safetensors"], ["training_args.bin"]),
        (
            ["modules.json", "1_Pooling/config.json", "2_A/config.json", "2_A/pytorch_model.bin"],
            ["2_A/rust_model.ot"],
        ),
    ],
)
def test_one_copy_of_the_weights_is_downloaded(tmp_path, monkeypatch, wanted, unwanted):
    def snapshot_download(name, revision=None, **patterns):
        for file in filter_repo_objects([*wanted, *unwanted], **patterns):
            (tmp_path / file).parent.mkdir(exist_ok=True)
            (tmp_path / file).write_text("{}")
        return tmp_path

    def fetch(name, file, options):
        path = tmp_path / options["subfolder"] / file
        snapshot_download(name, allow_patterns=[path.relative_to(tmp_path).as_posix()])
        return path if path.exists() else None

    monkeypatch.setattr(hub, "snapshot_download", snapshot_download)
    monkeypatch.setattr(hub, "fetch_file", fetch)
    hub.download("owner/name", with_pickles=True)
    files = (path for path in tmp_path.rglob("*") if path.is_file())
    assert {path.relative_to(tmp_path).as_posix() for path in files} == set(wanted)
