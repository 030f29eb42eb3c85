"""Models by their hub names."""

import pytest
from huggingface_hub import constants
from huggingface_hub.utils import logging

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
