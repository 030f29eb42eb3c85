import warnings

import pytest
import torch
import transformers as hf
from tiny_models import byte_tokenizer

from asp.cli.main import main


@pytest.fixture
def run(capsys):
    """Gives the output, or the one line of a failure. `run.warnings` holds the last run's."""

    def call(*arguments, fails=False):
        capsys.readouterr()
        with warnings.catch_warnings():
            warnings.filterwarnings("always", module=r"asp\.(cli\.|hf\.(batches|loaded_model))")
            try:
                status = main([str(each) for each in arguments])
            except SystemExit as stop:
                status = stop.code
        out, err = capsys.readouterr()
        call.warnings = [line for line in err.splitlines() if line.startswith("asp: warning: ")]
        assert bool(status) == fails, err
        assert err.count("\n") == fails + len(call.warnings), err
        return err if fails else out

    return call


@pytest.fixture
def llama(tmp_path):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = hf.LlamaConfig(vocab_size=260, num_hidden_layers=2, initializer_range=0.1, **sizes)
    hf.LlamaForCausalLM(config).save_pretrained(tmp_path / "llama")
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = None
    tokenizer.save_pretrained(tmp_path / "llama")
    return tmp_path / "llama"


@pytest.fixture
def texts(tmp_path):
    lines = (f"{number * 7919} is {number % 7} stars, 很好" for number in range(200))
    (tmp_path / "texts.txt").write_text("\n".join(lines), "utf-8")
    return tmp_path / "texts.txt"
