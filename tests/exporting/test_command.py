"""`asp export` and `asp generate`, and the C++ example on a file from the command."""

import io
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf
from support import pruned
from tiny_models import byte_tokenizer, tiny
from tokenizers import Tokenizer, decoders, models

import asp
from asp.cli.main import main
from asp.exporting.archive import tokenizer_files
from asp.runtime.tokenizer import ExportedTokenizer


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    torch.manual_seed(0)
    folder, tokenizer = tmp_path_factory.mktemp("chat"), byte_tokenizer()
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 257}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "sliding_window": 24}
    config = hf.MistralConfig(**sizes, **heads, initializer_range=0.3, eos_token_id=None)
    model = pruned(hf.MistralForCausalLM(config).eval())
    # ASCII only, so that no character is left half written.
    model.lm_head.weight.data[94:] = 0
    asp.save_compressed(model, folder)
    tokenizer.save_pretrained(folder)
    assert main(["export", str(folder), "--out", str(folder / "x.pt2"), "--max-length", "700"]) == 0
    return model, tokenizer, str(folder / "x.pt2")


def answer(model, tokenizer, messages):
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt"
    )
    output = model.generate(**inputs, max_new_tokens=9)
    return tokenizer.decode(output[0, inputs["input_ids"].shape[1] :])


@pytest.mark.parametrize(("batch", "length"), [(1, 1), (1, 690), (3, 17)])
def test_the_compiled_step_generates_what_transformers_does(chat, batch, length):
    model, served, ids = chat[0], asp.load_exported(chat[2]), torch.randint(257, (batch, length))
    mask = (torch.arange(length) >= 5 * torch.arange(batch)[:, None]).long()
    options = {"attention_mask": mask, "max_new_tokens": 10}
    assert torch.equal(served.generate(ids, **options), model.generate(ids, **options))


def test_generate_applies_the_template_without_transformers(chat):
    program = (
        "import sys; sys.modules['transformers'] = None; from asp.cli.main import main; main()"
    )
    command = [sys.executable, "-c", program, "generate", chat[2], "--max-new-tokens", "9"]
    text = "\ufeffCafé {{ 1 }}\r\n".encode()
    output = subprocess.run([*command, "--system", "Hi"], input=text, capture_output=True)
    messages = [{"role": "system", "content": "Hi"}, {"role": "user", "content": "Café {{ 1 }}"}]
    assert (output.stdout.decode(), output.stderr) == (answer(*chat[:2], messages) + "\n", b"")


def test_a_terminal_chats(chat, capsys, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("One\n\nTwo\n"))
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    assert main(["generate", chat[2], "--max-new-tokens", "9"]) == 0
    messages = []
    for turn in ("One", "Two"):
        messages.append({"role": "user", "content": turn})
        messages.append({"role": "assistant", "content": answer(*chat[:2], messages)})
    assert capsys.readouterr().out.splitlines() == [each["content"] for each in messages[1::2]]


def test_a_full_chat_drops_its_oldest_turns_and_goes_on(chat, capsys, monkeypatch):
    turns = ["a" * 300, "b" * 300, "x" * 800, "c" * 300]
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(turns)))
    monkeypatch.setattr(sys.stdin, "isatty", lambda: True)
    assert main(["generate", chat[2], "--max-new-tokens", "9", "--system", "Hi"]) == 0
    out, err = capsys.readouterr()
    answers = out.splitlines()
    kept = [("system", "Hi"), ("user", turns[1]), ("assistant", answers[1]), ("user", turns[3])]
    assert answers[2:] == [answer(*chat[:2], [{"role": r, "content": c} for r, c in kept])]
    assert err.count("Shorten it") == err.count("oldest turns") == 1


def test_raw_text_is_continued_and_a_seed_repeats_it(chat, capsys):
    def sample(seed):
        flags = ["--raw", "--temperature", "1.5", "--seed", seed, "--max-new-tokens", "9"]
        assert main(["generate", chat[2], *flags, "Once"]) == 0
        return capsys.readouterr().out

    assert sample("1") == sample("1") != sample("2") and sample("1").startswith("Once")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ([" "], "empty"),
        (["x" * 800], "max_length is 700"),
        (["x", "--top-p", "2"], "top_p"),
    ],
)
def test_bad_input_is_one_line(chat, arguments, cause, capsys):
    assert main(["generate", chat[2], *arguments]) == 1
    out, err = capsys.readouterr()
    assert not out and cause in err and err.count("\n") == 1


def test_a_character_of_several_tokens_streams_whole_and_a_template_may_refuse():
    text = ExportedTokenizer(tokenizer_files(byte_tokenizer()))
    assert list(map(text.decoder(), text.encode("a€"))) == ["a", "", "", "€"]
    with pytest.raises(ValueError, match="late"):
        text.encode_chat([{"role": role, "content": ""} for role in ("user", "system")])


@pytest.mark.parametrize(
    ("pieces", "expected"),
    [
        (["▁a", "<0xC3>", "<0xA9>", "<0xE2>", "o", "▁k"], "aé\ufffdo k"),
        (["▁a", "<s>", "▁", "▁k", "<0xE2>"], "a  k\ufffd"),
    ],
)
def test_a_stray_byte_spoils_only_itself(pieces, expected):
    vocabulary = {piece: id for id, piece in enumerate(pieces)}
    backend = Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1)])
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>")
    decode = ExportedTokenizer(tokenizer_files(tokenizer)).decoder()
    assert "".join(map(decode, vocabulary.values())) + decode.flush() == expected


def test_a_step_widens_its_cache_switches_its_rope_and_knows_the_tokenizers_ends(tmp_path):
    """One test for the three, because each export takes long to compile."""
    torch.manual_seed(0)
    config = hf.Phi3Config(
        **{"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 260},
        **{"num_attention_heads": 4, "pad_token_id": None, "eos_token_id": 2},
        **{"max_position_embeddings": 24, "original_max_position_embeddings": 16},
        rope_parameters={"rope_type": "longrope", "short_factor": [1] * 4, "long_factor": [8] * 4},
        initializer_range=0.3,
    )
    model, tokenizer = hf.Phi3ForCausalLM(config).eval().requires_grad_(False), byte_tokenizer()
    table, attention = model.model.embed_tokens.weight, model.model.layers[0].self_attn
    table[:, 0], table[5, 0], attention.qkv_proj.weight[64:, 0] = (
        0,
        5,
        1e5,
    )  # Only token 5 is large.
    tokenizer.add_special_tokens({"eos_token": "</s>", "extra_special_tokens": ["<|end|>"]})
    tokenizer.chat_template = "{% for m in messages %}{{ m.content }}\n<|end|>{% endfor %}"
    asp.quantize(model, layers=["*.mlp"], calibration=[torch.arange(6, 20)[None]])
    asp.export(model, tmp_path / "x.pt2", max_length=24, tokenizer=tokenizer)
    served = asp.load_exported(tmp_path / "x.pt2")
    assert served._config["cache_dtype"] == "float16"
    for start, end in ((6, 7), (6, 22), (6, 30), (0, 20)):
        ids = torch.arange(start, end)[None]
        torch.testing.assert_close(served(ids).logits, model(ids).logits, atol=0.2, rtol=0)
    for end in (2, *tokenizer.convert_tokens_to_ids(["</s>", "<|end|>"])):
        assert served.generate(ids[:, :1], forced_bos_token_id=end).tolist() == [[0, end]]


@pytest.mark.skipif(sys.platform != "linux", reason="the example links as on Linux")
def test_an_encoder_runs_in_python_and_without_it(tmp_path, capsys):
    config = tiny("bert").config
    config.type_vocab_size = 1
    model, file = pruned(hf.BertForSequenceClassification(config).eval()), tmp_path / "x.pt2"
    asp.save_compressed(model, tmp_path / "model")
    assert main(["export", str(tmp_path / "model"), "--out", str(file), "--quantize", "int8"]) == 0
    asp.quantize(model)
    for shape in ((3, 64), (1, 1), (1, 11)):
        inputs = {"input_ids": torch.randint(96, shape), "attention_mask": torch.ones(shape).long()}
        output = asp.load_exported(file)(**inputs)
        assert output.logits is output["logits"] is output[0] and list(output) == ["logits"]
        torch.testing.assert_close(output.logits, model(**inputs).logits, atol=2e-3, rtol=0)
    assert main(["generate", str(file), "x"]) == 1
    assert "not exported to generate" in capsys.readouterr().err

    source = Path(__file__).parents[2] / "examples" / "without_python"
    folder = shutil.copytree(source, tmp_path / "example", ignore=shutil.ignore_patterns("encode"))
    subprocess.run(["make", "-C", folder, f"PYTHON={sys.executable}"], check=True)
    assert "python" not in subprocess.getoutput(f"ldd {folder}/encode | cut -d= -f1").lower()
    run = [folder / "encode", file, *map(str, inputs["input_ids"][0].tolist())]
    printed = torch.tensor([list(map(float, subprocess.check_output(run, env={}).split()))])
    torch.testing.assert_close(printed, output.logits, atol=1e-5, rtol=1e-4)
    assert subprocess.run([*run, "96"], capture_output=True).returncode == 1
