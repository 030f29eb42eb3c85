"""`asp export` and `asp generate`, and the C++ example on a file from the command."""

import io
import json
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
import transformers as hf
from support import pruned
from tiny_models import byte_tokenizer, tiny
from tokenizers import Tokenizer, decoders, models

import asp
import asp.hf
from asp.cli.main import main
from asp.hf.export_files import side_files_of
from asp.runtime.tokenizer import ExportedTokenizer, TextStream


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


def pieces_of(backend, tokens, stops=()):
    stream = TextStream(backend, stops)
    for index, token in enumerate(tokens):
        stream.add(token, is_last=index + 1 == len(tokens))
        yield stream.read()
        if stream.has_stopped:
            return


@pytest.mark.parametrize(
    ("text", "stops", "expected"),
    [
        ("xaabz", ["ab"], ["x", "", "a", ""]),
        ("xab", ["abc"], ["x", "", "ab"]),
        ("xabc", ["bc", "abc"], ["x", "", "", ""]),
        ("x€y", ["€"], ["x", "", "", ""]),
        ("x<s>y", ["s"], ["x", "", "y"]),
        ("x<s>y", ["<s>"], ["x", ""]),
    ],
)
def test_a_stream_holds_back_what_may_become_a_stop_string(text, stops, expected):
    backend = byte_tokenizer().backend_tokenizer
    tokens = backend.encode(text, add_special_tokens=False).ids
    assert list(pieces_of(backend, tokens, stops)) == expected


def test_a_run_of_invalid_bytes_is_not_held_back_without_end():
    backend = byte_tokenizer().backend_tokenizer
    pieces = list(pieces_of(backend, backend.encode("é").ids[-1:] * 100))
    assert "".join(pieces) == "\ufffd" * 100 and max(map(len, pieces)) <= 32


def test_a_special_token_in_a_message_stays_text():
    tokenizer = ExportedTokenizer(side_files_of(None, byte_tokenizer(), generates=True))
    plain, posing = ([{"role": "user", "content": text}] for text in ("a<x>b", "a<s>b"))
    ids, special = tokenizer.encode_chat(posing), tokenizer.backend.token_to_id("<s>")
    assert ids.count(special) == tokenizer.encode_chat(plain).count(special)
    assert "a<s>b" in tokenizer.backend.decode(ids)


def test_generate_stops_before_a_string(chat, capsys):
    whole = answer(*chat[:2], [{"role": "user", "content": "One"}])
    flags = ["--max-new-tokens", "9", "--stop", "never", f"--stop={whole[4:6]}"]
    assert main(["generate", chat[2], "One", *flags]) == 0
    assert capsys.readouterr().out == whole[: whole.index(whole[4:6])] + "\n"


def test_a_language_model_opens_in_transformers_and_in_the_commands(chat, tmp_path, capsys):
    (model, tokenizer, file), messages = chat, [{"role": "user", "content": "One"}]
    assert asp.load_exported(file).tokenizer.apply_chat_template(messages, tokenize=False) == (
        tokenizer.apply_chat_template(messages, tokenize=False)
    )
    served = asp.hf.load_model(file)
    pipeline = hf.pipeline("text-generation", served, tokenizer=served.tokenizer)
    (result,) = pipeline(messages, max_new_tokens=9, do_sample=False)
    assert result["generated_text"][-1]["content"] == answer(model, tokenizer, messages)
    folder, sizes = str(Path(file).parent), ["--samples", "2", "--sequence-length", "16"]
    assert main(["compare", file, folder, *sizes, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["agreement"] == 1
    assert main(["bench", file, "--tokens", "8", "--seconds", "1"]) == 0
    assert "1x8 tokens" in capsys.readouterr().out
    for arguments, cause in [
        (["quantize", file, "--out", str(tmp_path)], "is an export"),
        (["compare", folder, file], "--eval"),
        (["bench", file, "--tokens", "701"], "700 positions"),
        (["bench", file, "--quantize", "int8"], "timed as it is"),
    ]:
        assert main(arguments) == 1 and cause in capsys.readouterr().err


def test_other_threads_run_during_a_call(chat, monkeypatch):
    served, ticks, is_done = asp.load_exported(chat[2]), [], threading.Event()
    run, during = served._export.run, []

    def count():
        while not is_done.wait(1e-5):
            ticks.append(None)

    def counting_run(inputs):
        before, outputs = len(ticks), run(inputs)
        during.append(len(ticks) - before)
        return outputs

    served._export, interval = served._export._replace(run=counting_run), sys.getswitchinterval()
    (thread := threading.Thread(target=count)).start()
    sys.setswitchinterval(100)  # The other thread now runs only if this one releases the GIL.
    try:
        served(torch.randint(257, (40, 700)))
    finally:
        sys.setswitchinterval(interval), is_done.set(), thread.join()
    assert max(during) > 1


def test_a_character_of_several_tokens_streams_whole_and_a_template_may_refuse():
    text = ExportedTokenizer(side_files_of(None, byte_tokenizer(), generates=True))
    assert list(pieces_of(text.backend, text.encode("a€"))) == ["a", "", "", "€"]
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
    assert "".join(pieces_of(tokenizer.backend_tokenizer, vocabulary.values())) == expected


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


def test_an_int4_model_with_a_tied_head_runs_as_it_does_in_eager_mode(tmp_path):
    model, ids = pruned(tiny("llama")), torch.randint(2, 96, (2, 12))
    for layers in ("lm_head", None):  # Alone, the head gets int4 whatever it costs.
        asp.quantize(model, "int4", calibration=[ids], layers=layers)
    asp.export(model, tmp_path / "x.pt2", max_length=24)
    with torch.no_grad():
        expected = model(ids).logits
    torch.testing.assert_close(
        asp.load_exported(tmp_path / "x.pt2")(ids).logits, expected, atol=0.02, rtol=0
    )
