"""Each library's models go through the commands whole, and the cost that is printed is true."""

import json
import re
import sys

import diffusers
import numpy as np
import pytest
import soundfile
import timm
import torch
import transformers as hf
from PIL import Image
from safetensors.torch import load_file
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tiny_models import tiny
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace

import asp
from asp.hf import load_model

SMALL = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
FEW = ["--samples", 8, "--sequence-length", 16]
MAGNITUDE = ["--method", "magnitude"]


def tokenizer(**options):
    words = Tokenizer(WordLevel({f"w{number}": number for number in range(96)}, unk_token="w0"))
    words.pre_tokenizer = Whitespace()
    special = {"pad_token": "w0", "bos_token": "w1", "model_max_length": 16}
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, **special, **options)


def texts(count=24):
    ids = np.random.default_rng(0).integers(2, 96, (count, 12))
    return [" ".join(map("w{}".format, row)) for row in ids]


def save_timm(folder):
    arguments = {"img_size": 32, "embed_dim": 32, "depth": 1, "num_heads": 2}
    model = timm.create_model(
        "vit_tiny_patch16_224",
        num_classes=32,
        pretrained_cfg_overlay={"input_size": (3, 32, 32)},
        **arguments,
    )
    timm.models.save_for_hf(model.bfloat16(), folder, model_args=arguments, safe_serialization=True)


def save_vit(folder):
    hf.ViTForImageClassification(hf.ViTConfig(image_size=32, **SMALL)).save_pretrained(folder)
    hf.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)


def save_whisper(folder):
    sizes = {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 64))
    }
    tokens = dict.fromkeys(
        ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1
    )
    config = hf.WhisperConfig(
        vocab_size=96,
        d_model=32,
        max_source_positions=50,
        max_target_positions=16,
        begin_suppress_tokens=None,
        **sizes,
        **tokens,
    )
    hf.WhisperForConditionalGeneration(config).save_pretrained(folder)
    hf.WhisperFeatureExtractor(chunk_length=1).save_pretrained(folder)


def save_t5(folder):
    config = hf.T5Config(vocab_size=96, d_model=32, d_kv=16, d_ff=64, num_layers=1, num_heads=2)
    hf.T5ForConditionalGeneration(config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)


def save_embedder(folder):
    hf.BertModel(hf.BertConfig(vocab_size=96, **SMALL)).save_pretrained(folder / ".inner")
    tokenizer().save_pretrained(folder / ".inner")
    parts = [
        modules.Transformer(str(folder / ".inner")),
        modules.Pooling(32),
        modules.Dense(32, 16),
    ]
    SentenceTransformer(modules=[*parts, modules.Normalize()]).save(
        str(folder), create_model_card=False
    )


UNET = {"sample_size": 8, "block_out_channels": (32,), "layers_per_block": 1}
UNET |= {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}


def save_ddpm(folder):
    diffusers.DDPMPipeline(
        diffusers.UNet2DModel(**UNET), diffusers.DDPMScheduler()
    ).save_pretrained(folder)


def save_unet(folder):
    diffusers.UNet2DModel(**UNET).save_pretrained(folder)


def save_stable_diffusion(folder):
    diffusers.StableDiffusionPipeline(
        diffusers.AutoencoderKL(block_out_channels=(32,)),
        hf.CLIPTextModel(hf.CLIPTextConfig(vocab_size=96, bos_token_id=1, eos_token_id=2, **SMALL)),
        tokenizer(),
        diffusers.UNet2DConditionModel(cross_attention_dim=32, **UNET),
        diffusers.DDIMScheduler(steps_offset=1, clip_sample=False),
        None,
        None,
        requires_safety_checker=False,
    ).save_pretrained(folder)


def by_timm(folder):
    return timm.create_model(f"local-dir:{folder}", pretrained=True).bfloat16()


def by_pipeline(folder):
    return diffusers.DiffusionPipeline.from_pretrained(folder)


KINDS = {
    "timm": (save_timm, "images", by_timm),
    "vit": (save_vit, "images", hf.ViTForImageClassification.from_pretrained),
    "whisper": (save_whisper, "sounds", hf.WhisperForConditionalGeneration.from_pretrained),
    "t5": (save_t5, "texts.csv", hf.T5ForConditionalGeneration.from_pretrained),
    "embedder": (save_embedder, "texts.csv", lambda folder: SentenceTransformer(str(folder))),
    "ddpm": (save_ddpm, "images", by_pipeline),
    "unet": (save_unet, "images", diffusers.UNet2DModel.from_pretrained),
    "stable diffusion": (save_stable_diffusion, "texts.csv", by_pipeline),
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder, draws = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    for name in ("images/cats", "images/dogs", "sounds"):
        (folder / name).mkdir(parents=True)
    for at in range(10):
        pixels = Image.fromarray(draws.integers(0, 255, (40, 30 + at, 3), dtype=np.uint8))
        name = f"cats/{at}.JPG" if at % 2 else f"dogs/{at}.png"
        pixels.convert("L" if at == 3 else "RGB").save(folder / "images" / name)
        soundfile.write(folder / "sounds" / f"{at}.wav", draws.normal(0, 0.1, (6000, 2)), 8000)
    (folder / "images" / "._0.png").write_text("a Mac's")
    (folder / "texts.csv").write_text("\n".join(["id;Text", *(f"7;{each}" for each in texts())]))
    return folder


def weights(whole):
    parts = getattr(whole, "components", {"": whole})
    return {
        f"{name}/{key}": value
        for name, part in parts.items()
        if isinstance(part, torch.nn.Module)
        for key, value in part.state_dict().items()
    }


def files(folder):
    names = (each.relative_to(folder) for each in folder.rglob("*") if each.is_file())
    return {str(each) for each in names if not str(each).startswith(".")}


def figure(name, out):
    return float(re.search(rf"^{name}.*? +([\d.e-]+)%?$", out, re.MULTILINE)[1])


@pytest.mark.filterwarnings("ignore:.*calibration")  # these are too few for a good result
@pytest.mark.parametrize("kind", KINDS)
def test_a_model_goes_through_whole(run, data, tmp_path, kind):
    save, inputs, by_its_library = KINDS[kind]
    source, out, plain, again = (tmp_path / name for name in ("source", "out", "plain", "again"))
    save(source)
    given = ["--eval", data / inputs, *FEW]
    pruning = ["--calibration", data / inputs, "--method", "wanda", "--pattern", "2:4"]
    printed = run("prune", source, "--out", out, *pruning, *given)
    assert figure("divergence", printed) > 0
    assert printed.endswith(run("compare", out, source, *given).partition("\n")[2])

    run("decompress", out, plain, "--max-shard-size", "1GB" if kind != "timm" else "9KB")
    run("compress", plain, again)
    assert files(source) == files(out) == files(plain) == files(again)
    dense, sparse = weights(by_its_library(source)), weights(load_model(out))
    torch.testing.assert_close(weights(by_its_library(plain)), sparse, rtol=0, atol=0)
    torch.testing.assert_close(weights(load_model(again)), sparse, rtol=0, atol=0)
    assert dense.keys() == sparse.keys()
    changed = [key for key in dense if not torch.equal(dense[key], sparse[key])]
    assert changed and all(asp.calculate_density(sparse[key]) <= 0.5 for key in changed)
    assert {each.dtype for each in dense.values()} == {each.dtype for each in sparse.values()}
    listed = json.loads(run("inspect", out, "--json"))["tensors"]
    assert sum(each["masked"] for each in listed) == len(changed)


@pytest.mark.parametrize("kind", ["timm", "embedder", "unet", "stable diffusion"])
def test_bench_takes_each_library(run, tmp_path, monkeypatch, kind):
    monkeypatch.setattr(torch, "compile", lambda model, **_: model)
    monkeypatch.setattr("asp.cli.bench._MIN_ROUNDS", 1)
    monkeypatch.setattr(asp, "compile", lambda model, **_: asp.pack(model))
    KINDS[kind][0](tmp_path)
    assert "x as fast" in run("bench", tmp_path, "--seconds", 1)


def test_an_embedders_cost_is_that_of_its_embeddings(run, data, tmp_path):
    save_embedder(tmp_path / "source")
    out = run(
        "prune",
        tmp_path / "source",
        "--out",
        tmp_path / "out",
        "--eval",
        data / "texts.csv",
        "--quantize",
        "int8",
        *MAGNITUDE,
    )
    ours, theirs = (load_model(tmp_path / name).encode(texts()) for name in ("out", "source"))
    error = ((ours - theirs) ** 2).sum() / (theirs**2).sum()
    assert figure("divergence", out) == pytest.approx(error, rel=0.02)
    count = sum(map(len, tokenizer()(texts()).input_ids))
    assert f"gives {count} of the 1,024 tokens" in run.warnings[0]


@pytest.mark.parametrize(("lines", "is_short"), [(5, True), (99, False)])
def test_only_data_that_runs_out_is_called_short(run, tmp_path, lines, is_short):
    save_embedder(tmp_path / "source")
    # The long lines come last, so that a fifth of the lines is more than a fifth of the tokens.
    (tmp_path / "texts.txt").write_text("w5 w6\n" * 30 + ("w7 " * 16 + "\n") * lines)
    flags = ["--calibration", tmp_path / "texts.txt", "--method", "wanda", "--pattern", "2:4", *FEW]
    assert "held out" in run("prune", tmp_path / "source", "--out", tmp_path / "out", *flags)
    assert any("of the 128 tokens" in each for each in run.warnings) == is_short


def test_an_embedder_whose_config_names_a_head(run, data, tmp_path):
    save_embedder(tmp_path / "a")
    config = tmp_path / "a" / "config.json"
    config.write_text(config.read_text().replace("BertModel", "BertForMaskedLM"))
    flags = ["--eval", data / "texts.csv", *FEW, *MAGNITUDE]
    out = run("prune", tmp_path / "a", "--out", tmp_path / "b", *flags)
    assert 0.9 < figure("cosine", out) <= 1
    assert weights(load_model(tmp_path / "b")).keys() == weights(load_model(tmp_path / "a")).keys()


def test_a_pipeline_opens_in_its_denoisers_dtype(run, tmp_path):
    save_stable_diffusion(tmp_path)
    out = run(
        "prune", tmp_path, "--out", tmp_path, "--dtype", "bfloat16", "--overwrite", *MAGNITUDE
    )
    assert "DENSE_COPY" in out
    dtypes = {each.dtype for each in weights(load_model(tmp_path)).values()}
    assert dtypes == {torch.bfloat16}


def test_a_head_that_the_class_does_not_use_stays(run, tmp_path):
    hf.BertForPreTraining(hf.BertConfig(vocab_size=96, **SMALL)).save_pretrained(tmp_path / "a")
    config = tmp_path / "a" / "config.json"
    config.write_text(config.read_text().replace("ForPreTraining", "ForMaskedLM"))
    out = run("prune", tmp_path / "a", "--out", tmp_path / "b", *MAGNITUDE)
    before, after = (load_file(tmp_path / name / "model.safetensors") for name in "ab")
    for key in ("cls.seq_relationship.weight", "bert.pooler.dense.bias"):
        assert torch.equal(before[key], after[key])
    assert "accuracy cost is unmeasured" in out and "--eval DATA" in out


@pytest.fixture
def llama(tmp_path):
    tiny("llama").save_pretrained(tmp_path / "llama")
    template = (
        "{% for turn in messages %}{{ 'w2' if turn.role == 'user' else 'w3' }} "
        "{{ turn.content }} {% endfor %}"
    )
    tokenizer(chat_template=template).save_pretrained(tmp_path / "llama")
    return tmp_path / "llama"


def test_conversations_go_through_the_template_and_the_last_are_held_out(run, llama, tmp_path):
    pairs = list(zip(texts(16)[::2], texts(16)[1::2], strict=True))
    records = ({"id": "w9", "prompt": a, "response": b} for a, b in pairs)
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    flags = ["--calibration", tmp_path / "a.jsonl", "--method", "wanda", *FEW]
    out = run("prune", llama, "--out", tmp_path / "x", *flags)
    assert "field 'prompt' + 'response'" in out and "held out" in out
    ids = tokenizer()(" ".join(f"w2 {a} w3 {b}" for a, b in pairs), return_tensors="pt").input_ids
    windows, expected = ids.split(16, dim=1), tiny("llama")
    asp.prune_model(expected, method="wanda", calibration=windows[:8])
    torch.testing.assert_close(weights(load_model(tmp_path / "x")), weights(expected))
    assert out.endswith(f"{asp.compare(expected, tiny('llama'), windows[8:10])}\n")


def test_without_data_a_causal_model_is_measured_on_its_own_text(run, llama):
    model = tiny("llama")
    for each in model.parameters():
        each.data *= 10  # so that its predictions are sharp
    model.save_pretrained(llama)
    out = run("prune", llama, "--out", llama, "--overwrite", *FEW, *MAGNITUDE)
    assert figure("divergence", out) > 0.5
    assert "heavily. Prune again with --method admm" in run.warnings[0]


def test_evaluating_on_the_calibration_data_gets_a_warning(run, llama, data, tmp_path):
    (tmp_path / "a.txt").write_text("\n".join(texts()))
    flags = ["--calibration", data / "texts.csv", "--field", "text", "--eval", tmp_path / "a.txt"]
    run("prune", llama, "--out", tmp_path / "x", "--method", "wanda", *flags, *FEW)
    assert "will be underestimated" in run.warnings[0]


def test_a_model_that_fails_to_write_is_still_pruned(run, llama, monkeypatch):
    monkeypatch.setattr("asp.hf.batches.generate_calibration", lambda *_, **__: 1 / 0)
    out = run("prune", llama, "--out", llama / "x", *MAGNITUDE)
    assert "made no samples (division by zero)" in out


def test_a_weights_file_brings_its_neighbours_only_from_a_models_folder(run, llama, tmp_path):
    (llama / "config.json").unlink()
    run("compress", llama / "model.safetensors", tmp_path / "whole")
    assert files(tmp_path / "whole") == files(llama)
    (downloads := tmp_path / "downloads").mkdir()
    (downloads / "letter.txt").write_text("private")
    run(
        "compress",
        (llama / "model.safetensors").rename(downloads / "model.safetensors"),
        llama / "x",
    )
    assert files(llama / "x") == {"model.safetensors"}


@pytest.mark.parametrize("command", [["prune", "--out"], ["compress"], ["decompress"]])
def test_a_file_in_the_targets_way_is_named_before_the_source_is_sought(run, tmp_path, command):
    (tmp_path / "file").touch()
    verb, *flags = command
    error = run(verb, tmp_path / "absent", *flags, tmp_path / "file" / "x", fails=True)
    assert f"{tmp_path / 'file'} is a file" in error


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--calibration", "images"], "holds images, and LlamaForCausalLM reads texts"),
        (["--eval", "sounds"], "holds sounds, and .* Give it a file of texts"),
        (["--calibration", "texts.csv", "--field", "body"], "Choose among 'id', 'text'"),
        (["--field", "text"], "neither is given"),
        (["--device", "gpu"], "--device gpu cannot be used"),
        (["--device", "meta"], "--device meta cannot be used"),
    ],
)
def test_bad_data_is_one_line(run, llama, data, tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(data)
    assert re.search(message, run("prune", llama, "--out", tmp_path / "x", *flags, fails=True))
    assert not (tmp_path / "x").exists()


def test_bad_models_are_one_line(run, tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text('{"layers": 3}')
    command = ("prune", tmp_path, "--out", tmp_path / "x", *MAGNITUDE)
    assert "describes no model of transformers, timm" in run(*command, fails=True)
    save_timm(tmp_path)
    (tmp_path / "cut.png").write_bytes(b"\x89PNG")
    assert "cut.png is not a valid image" in run(*command, "--eval", tmp_path, fails=True)
    monkeypatch.setitem(sys.modules, "timm", None)
    assert "pip install timm" in run(*command, fails=True)
    assert not (tmp_path / "x").exists()
