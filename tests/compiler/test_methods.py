"""`generate`, and methods that take text."""

import pytest
import torch
import transformers as hf
from support import Recorder, pruned, runs_sparse
from torch import nn

import asp


@pytest.mark.parametrize("is_method", [False, True])
def test_varied_requests_stay_sparse(is_method):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "vocab_size": 32}
    config = hf.LlamaConfig(**sizes, num_hidden_layers=1, pad_token_id=0, eos_token_id=None)
    model, how = (
        pruned(hf.LlamaForCausalLM(config).eval()),
        {"kernels": "sparse", "backend": "eager"},
    )
    generate = (
        asp.compile(model.generate, **how) if is_method else asp.compile(model, **how).generate
    )
    requests = [(1, 30, {}), (1, 5, {}), (2, 6, {}), (1, 9, {"num_beams": 3})]
    requests += [(batch, 9, {"cache_implementation": "static"}) for batch in (1, 2)]
    for batch, length, options in requests[: 1 if is_method else None]:
        ids = torch.randint(1, 32, (batch, length))
        ids[0, : 2 * (batch - 1)] = 0
        options = {**options, "attention_mask": (ids > 0).long(), "max_new_tokens": 3}
        assert torch.equal(generate(ids, **options), model.generate(ids, **options))
        with torch.profiler.profile() as profile:
            generate(ids, **options)
        assert sum(event.name == "aten::mm" for event in profile.events()) == 3  # the head's


class Embedder(nn.Sequential):
    calls = 0

    def features(self, texts):
        rows = [torch.tensor([ord(each) for each in text.ljust(16)[:16]]) / 99 for text in texts]
        return torch.stack(sorted(rows, key=lambda row: row.sum().item()))

    @torch.no_grad()
    def encode(self, texts):
        self.calls += 1
        return self(self.features(texts))

    @torch.no_grad()
    def encode_by_parts(self, texts):
        return self[0](self.features(texts))


def test_a_method_that_takes_text_compiles_only_the_forward_pass():
    model, recorder = pruned(Embedder(nn.Linear(16, 16))), Recorder()
    encode = asp.compile(model.encode, kernels="sparse", backend=recorder)
    for count in (2, 5, 1, 9, 3, 1, 12):
        texts = [str(7**at) for at in range(count)]
        torch.testing.assert_close(encode(texts), model.encode(texts))
    assert len(recorder.graphs) == len(recorder.asp_ops()) == 3
    assert model.calls == 14 and "forward" not in vars(model)


def test_one_that_skips_the_forward_pass_is_compiled_whole():
    model = pruned(Embedder(nn.Linear(16, 16)))
    encode = asp.compile(model.encode_by_parts, kernels="sparse", backend="eager")
    for _ in range(2):
        torch.testing.assert_close(encode(["a"]), model.encode(["a"]))
    assert runs_sparse(model) == ["0.weight"]
