"""Pretrained models from Hugging Face, pruned to 2:4 by magnitude unless stated."""

import copy
from collections.abc import Iterator

import torch
import transformers
from torch import Tensor, nn

import asp
from benchmarks import onnx_decoding, peers, training
from benchmarks.recipes import Recipe
from benchmarks.texts import batched, reviews
from benchmarks.timing import Result, Settings, race

DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SMOLLM = "HuggingFaceTB/SmolLM2-135M"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DISTILGPT2 = "distilbert/distilgpt2"
PYTHIA = "EleutherAI/pythia-70m"
RESNET = "microsoft/resnet-50"
# The number of sentences that DistilBERT is calibrated on, for each pattern.
_SST2_SENTENCES = {(2, 4): 512, (4, 16): 1024}
_NEW_TOKENS = 32
_WHOLE_MODEL_SECONDS = 10  # A multiple of --seconds.


class Logits(nn.Module):
    def __init__(self, model: nn.Module, **options: object) -> None:
        super().__init__()
        self.model, self.options = model, options

    def forward(self, *inputs: Tensor) -> Tensor:
        return self.model(*inputs, **self.options).logits


class SentenceEmbeddings(nn.Module):
    """The mean of the tokens' vectors, as sentence-transformers takes it for this model."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = transformers.AutoModel.from_pretrained(MINILM, add_pooling_layer=False)

    def forward(self, input_ids: Tensor, attention_mask: Tensor, **_: Tensor) -> dict[str, Tensor]:
        tokens = self.encoder(input_ids, attention_mask).last_hidden_state
        sums = (tokens * attention_mask[..., None]).sum(dim=1)
        return {"token_embeddings": tokens, "sentence_embedding": nn.functional.normalize(sums)}


def pruned(auto: type, name: str, algo: asp.MaskAlgo = asp.MASK_1D) -> nn.Module:
    transformers.logging.disable_progress_bar()
    model = auto.from_pretrained(name, dtype=torch.float32)
    asp.prune_model(model, algo=algo)
    return model.eval()


def classifiers(settings: Settings) -> Iterator[tuple[Recipe, Logits]]:
    """Yield DistilBERT at 4:16 and at 2:4. With data, it is calibrated as for its accuracy."""
    transformers.logging.disable_progress_bar()
    for recipe in (Recipe(4, 16), Recipe(2, 4)):
        model = transformers.AutoModelForSequenceClassification.from_pretrained(DISTILBERT)
        if settings.data is None:
            asp.prune_model(model, recipe.n, recipe.m)
        else:
            texts = reviews(settings.data, "train.tsv")[0][: _SST2_SENTENCES[recipe.n, recipe.m]]
            batches = batched(texts, transformers.AutoTokenizer.from_pretrained(DISTILBERT))
            recipe.apply(model, batches, settings.kept, "sst2")
        yield recipe, Logits(model).eval()


@torch.no_grad()
def _race_forward(
    settings: Settings, name: str, case: str, model: Logits, *inputs: Tensor
) -> Result:
    runs = peers.torch_contenders(model.eval(), inputs)
    runs["onnxruntime"] = peers.onnx_runtime(model, inputs)
    if inputs[0].dim() == 4:
        last = copy.deepcopy(model).to(memory_format=torch.channels_last)
        runs["eager channels_last"] = lambda x: last(
            x.contiguous(memory_format=torch.channels_last)
        )
    laps = race(peers.checked(runs, inputs), _WHOLE_MODEL_SECONDS * settings.seconds)
    return Result(name, case, laps, note=peers.kernels_used(model))


def sentences(settings: Settings) -> Tensor:
    """Return a batch of 8 sequences of 128 token ids."""
    if settings.data is None:
        return torch.randint(1000, 30000, (8, 128))
    lines = min(settings.data.glob("sst2/*.tsv")).read_text(encoding="utf-8").splitlines()
    texts = [" ".join(line.partition("\t")[0] for line in lines[at:400:8]) for at in range(8)]
    return transformers.AutoTokenizer.from_pretrained(DISTILBERT)(
        texts, max_length=128, truncation=True, padding="max_length", return_tensors="pt"
    ).input_ids


def distilbert(settings: Settings) -> Iterator[Result]:
    model = pruned(transformers.AutoModelForSequenceClassification, DISTILBERT)
    yield _race_forward(settings, "DistilBERT", "8x128 tokens", Logits(model), sentences(settings))


def fine_tuning(settings: Settings) -> Iterator[Result]:
    model = pruned(transformers.AutoModelForSequenceClassification, DISTILBERT, asp.MASK_2D_BEST)
    dense, batch = (
        copy.deepcopy(model.train()),
        (torch.randint(1000, 30000, (16, 128)), torch.arange(16) % 2),
    )
    asp.remove_masks(dense)
    torch.compiler.reset()
    steps = {
        "asp": asp.compile(training.fine_tuning_step(model, *batch), sparse_weight_grad=True),
        "eager": training.fine_tuning_step(copy.deepcopy(dense), *batch),
        "inductor": torch.compile(training.fine_tuning_step(dense, *batch)),
    }
    laps = race(steps, _WHOLE_MODEL_SECONDS * settings.seconds)
    assert all(layer["valid"] for layer in asp.summary(model).to_dict()["layers"])
    yield Result(
        "DistilBERT fine-tuning step", "16x128 tokens", laps, note=peers.kernels_used(model)
    )


def resnet(settings: Settings) -> Iterator[Result]:
    model = pruned(transformers.AutoModelForImageClassification, RESNET)
    yield _race_forward(
        settings, "ResNet-50", "8x224x224", Logits(model), torch.randn(8, 3, 224, 224)
    )


@torch.no_grad()
def _one_token(settings: Settings, model: Logits, token: Tensor) -> Result:
    """Time one token against plain `torch.compile`. The generation case has the faster peers."""
    torch.compiler.reset()
    runs = {
        "asp": asp.compile(peers.own_entry(model)),
        "eager": copy.deepcopy(model),
        "inductor": peers.inductor(copy.deepcopy(model), (token,), freezing=False),
    }
    # The logits are large, and so are their rounding errors.
    laps = race(peers.checked(runs, (token,), 1e-3), _WHOLE_MODEL_SECONDS * settings.seconds)
    return Result("SmolLM2 forward", "1 token", laps, note=peers.kernels_used(model))


def smollm(settings: Settings) -> Iterator[Result]:
    model = pruned(transformers.AutoModelForCausalLM, SMOLLM)
    prompt = transformers.AutoTokenizer.from_pretrained(SMOLLM)(
        "The history of the bicycle begins", return_tensors="pt"
    )
    yield _one_token(settings, Logits(model, use_cache=False), prompt.input_ids[:, :1])

    torch.compiler.reset()
    options = {
        "max_new_tokens": _NEW_TOKENS,
        "min_new_tokens": _NEW_TOKENS,
        "do_sample": False,
        "pad_token_id": 0,
    }
    generators = {"asp": asp.compile(model), "eager": copy.deepcopy(model)}
    generators["asp packed, eager"] = asp.pack(copy.deepcopy(model))
    with torch._dynamo.config.patch(recompile_limit=64):  # The contenders share one `forward`.
        for name, freezing in [("inductor", False), ("inductor frozen", True)]:
            twin = generators[name] = copy.deepcopy(model)
            twin.forward = torch.compile(twin.forward, options={"freezing": freezing})
            with torch._inductor.config.patch(freezing=freezing):
                twin.generate(**prompt, **options)
        runs = {
            name: lambda each=each: each.generate(**prompt, **options)
            for name, each in generators.items()
        }
        runs["onnxruntime"] = onnx_decoding.greedy(model, prompt.input_ids, _NEW_TOKENS)
        laps = race(peers.checked(runs, ()), _WHOLE_MODEL_SECONDS * settings.seconds)
    yield Result(
        "SmolLM2 generate", f"{_NEW_TOKENS} new tokens", laps, note=peers.kernels_used(model)
    )
