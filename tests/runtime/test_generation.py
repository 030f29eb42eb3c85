"""The loop and the step, on the lowered graph. test_command.py runs them compiled."""

import functools
import gc
import itertools
import threading
import warnings
import weakref

import pytest
import torch
import transformers as hf
from support import assert_same_state, pruned, snapshot
from tiny_models import byte_tokenizer

import asp
from asp.exporting.capture import capture_step
from asp.exporting.example import inference_clone
from asp.hf import decoding_probe, decoding_step
from asp.hf.decoding_step import DecodingStep
from asp.runtime import decoder, generation, kv_cache
from asp.runtime.archive import LoadedExport
from asp.runtime.generation_options import GenerationOptions
from asp.runtime.requests import Generation, Scoring
from asp.runtime.sampling import next_token

SIZES = {
    **{"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "head_dim": 8},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 48},
    **{"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
    "initializer_range": 0.3,  # or it repeats one token, whatever it attends to
}


def causal(kind, **more):
    torch.manual_seed(0)
    config = hf.AutoConfig.for_model(kind, **{**SIZES, **more})
    return pruned(hf.AutoModelForCausalLM.from_config(config).eval())


@torch.no_grad()
def lowered(model, max_length=48):
    """The model to serve, and the number of tokens in each of its steps."""
    captured, steps = capture_step(DecodingStep(inference_clone(model), max_length)), []

    def run(inputs):
        steps.append(len(inputs[0]))
        return captured.module(*inputs)

    contents = LoadedExport({"model": "Tiny", **captured.manifest}, {}, run)
    return generation.ExportedLanguageModel(contents), steps


@torch.no_grad()
def eager(model, max_length=48):
    """The model to serve, on a step that is not traced."""
    step = DecodingStep(inference_clone(model), max_length)
    run = torch.no_grad()(lambda inputs: [step(*inputs[:4], inputs[4:])])
    manifest = {"model": "Tiny", "language_model": step.description()}
    return generation.ExportedLanguageModel(LoadedExport(manifest, {}, run))


@functools.cache
def llama():
    model = causal("llama")
    return model, *lowered(model)


def prompt(*shape, seed=0):
    return torch.randint(3, 50, shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        ("qwen2", {}),
        ("gpt2", {}),
        ("gpt_neox", {}),
        ("mistral", {"sliding_window": 5}),
        ("mixtral", {"num_local_experts": 3}),
        (
            "gemma2",
            {"sliding_window": 5, "attn_logit_softcapping": 1.0, "attn_implementation": "eager"},
        ),
    ],
)
def test_an_architecture_generates_what_transformers_does(kind, more):
    model, ids = causal(kind, **more), prompt(2, 11)
    before, attention = snapshot(model), model.config._attn_implementation
    served, mask = lowered(model)[0], torch.arange(11) >= torch.tensor([[4], [0]])
    options = {"attention_mask": mask.long(), "max_new_tokens": 12, "min_new_tokens": 12}
    assert torch.equal(served.generate(ids, **options), model.generate(ids, **options))
    torch.testing.assert_close(served(ids).logits, model(ids).logits, atol=1e-4, rtol=1e-4)
    assert_same_state(model, before)
    assert model.config.use_cache and model.config._attn_implementation == attention


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"max_length": 9},
        {"max_new_tokens": 30, "repetition_penalty": 1.7},
        {"max_new_tokens": 30, "eos_token_id": list(range(20, 30))},
        {"max_new_tokens": 30, "eos_token_id": list(range(20, 30)), "min_new_tokens": 6},
        {"max_new_tokens": 30, "eos_token_id": torch.arange(20, 30), "pad_token_id": 1},
        {"eos_token_id": list(range(10, 40)), "min_length": 11},
        {"suppress_tokens": list(range(3, 25)), "begin_suppress_tokens": list(range(25, 45))},
        {"max_new_tokens": 40, "suppress_tokens": list(range(40)), "no_repeat_ngram_size": 2},
        {"bad_words_ids": [[a, b] for a in range(3, 50) for b in range(a % 2, 50, 2)] + [[5], [2]]},
        {"max_new_tokens": 5, "forced_eos_token_id": 7},
        {"num_beams": 1, "use_cache": True, "output_scores": False, "logits_processor": None},
        {"generation_config": hf.GenerationConfig(max_new_tokens=4, repetition_penalty=5.0)},
        {"do_sample": True, "top_k": 1, "temperature": 5.0},
        {"do_sample": True, "top_k": 0, "top_p": 1e-6},
    ],
)
@pytest.mark.parametrize("batch", [1, 3])
def test_options_mean_what_they_do_in_transformers(options, batch):
    (model, served, _), ids = llama(), prompt(batch, 6)
    ids[0, : batch - 1] = options.get("pad_token_id", 0)  # without a mask, both take it for padding
    assert torch.equal(served.generate(ids, **options), model.generate(ids, **options))


def test_the_defaults_are_the_models():
    model, ids = causal("llama", num_hidden_layers=1), prompt(1, 1)
    model.generation_config.update(max_new_tokens=7, repetition_penalty=3.0, eos_token_id=None)
    model.generation_config.forced_bos_token_id = 9
    model.generation_config.begin_suppress_tokens = [int(model.generate(ids)[0, 2])]
    assert torch.equal(eager(model).generate(ids), model.generate(ids))


@pytest.mark.parametrize("setting", [{"num_beams": 2}, {"sequence_bias": [[[3], 1.0]]}])
def test_a_default_that_an_export_cannot_follow_is_refused(setting, tmp_path):
    model = causal("llama", num_hidden_layers=1)
    model.generation_config.update(**setting)
    with pytest.raises(ValueError, match=f"sets {next(iter(setting))}"):
        asp.export(model, tmp_path / "model.pt2", max_length=16)


def test_the_repetition_penalty_leaves_padding_out():
    (model, served, _), ids = llama(), prompt(1, 4)
    best = model.generate(ids, max_new_tokens=1, repetition_penalty=9.0)[:, -1:]
    padded, mask = torch.cat([best, ids], 1), torch.tensor([[0, 1, 1, 1, 1]])
    assert served.generate(padded, mask, max_new_tokens=1, repetition_penalty=9.0)[0, -1] == best


def long_rope():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
    return causal("phi3", original_max_position_embeddings=16, rope_parameters=rope)


@torch.no_grad()
def test_long_rope_follows_the_length_of_each_sequence(monkeypatch):
    monkeypatch.setattr(decoder, "_MAX_STEP_TOKENS", 8)
    model, ids = long_rope(), prompt(2, 30)
    served, mask = lowered(model)[0], torch.arange(30) < torch.tensor([[16], [30]])
    logits = served(ids, mask).logits
    torch.testing.assert_close(logits[:1, :16], model(ids[:1, :16]).logits, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(logits[1:], model(ids[1:]).logits, atol=1e-4, rtol=1e-4)
    # Each prompt shares its start with the one before, whose keys may be of the other kind.
    for length, new in [(12, 9), (10, 3), (20, 3), (25, 3), (16, 3)]:
        start, options = ids[:1, :length], {"max_new_tokens": new, "min_new_tokens": new}
        assert torch.equal(served.generate(start, **options), model.generate(start, **options))


@torch.no_grad()
def test_dynamic_rope_runs_within_its_original_context_only(tmp_path):
    model = causal("llama", rope_parameters={"rope_type": "dynamic", "factor": 4.0})
    expected = model(ids := prompt(1, 48)).logits
    torch.testing.assert_close(lowered(model)[0](ids).logits, expected, atol=1e-4, rtol=1e-4)
    with pytest.raises(ValueError, match="max_length must be at most 48"):
        asp.export(model, tmp_path / "model.pt2", max_length=49)


def llama4(**more):
    layers = {"moe_layers": [], "no_rope_layers": [1, 0], "intermediate_size_mlp": 64}
    return causal("llama4_text", **layers, **more)


@torch.no_grad()
def test_llama4_scales_queries_by_position_and_not_by_place_in_the_step():
    model, ids = llama4(floor_scale=10, attention_chunk_size=11), prompt(2, 30)
    torch.testing.assert_close(eager(model)(ids).logits, model(ids).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("build", "handler", "max_length"),
    [
        (long_rope, "freeze_rope", 48),
        (lambda: llama4(floor_scale=30), "take_over_query_scaling", 48),
        (
            lambda: llama4(floor_scale=9000, max_position_embeddings=10**5),
            "take_over_query_scaling",
            10**5,
        ),
    ],
)
def test_an_unknown_use_of_positions_is_refused(build, handler, max_length, monkeypatch):
    monkeypatch.setattr(decoding_probe, "_MAX_TOKENS", 64)
    monkeypatch.setattr(decoding_step, handler, lambda *_: None if "rope" in handler else {})
    with pytest.raises(ValueError, match="changes its logits"):
        eager(build(), max_length)


@pytest.mark.parametrize(
    ("token", "factor", "dtype"),
    [(None, 1, "float16"), (5, 1e5, "float16"), (None, 1e5, "float32"), (None, 1e-8, "float32")],
)
@torch.no_grad()
def test_values_outside_the_range_of_float16_keep_their_precision(token, factor, dtype):
    model = causal("llama", num_hidden_layers=1, max_position_embeddings=12)
    table, attention = model.model.embed_tokens.weight, model.model.layers[0].self_attn
    if token is None:
        attention.v_proj.weight *= factor
    else:  # The probes at export do not hold this token, so the cache overflows while it runs.
        table[:, 0], table[token, 0], attention.v_proj.weight[:, 0] = 0, 5, factor
    attention.o_proj.weight /= factor
    served = eager(asp.quantize(model, layers=["*.mlp"], calibration=[prompt(1, 9)]), 12)
    ids = torch.tensor([[4, 5, 7, 8]])
    assert served._config["cache_dtype"] == dtype
    torch.testing.assert_close(served(ids).logits, model(ids).logits, atol=0.1, rtol=0)


@pytest.mark.parametrize(
    ("top_k", "top_p", "min_p"), [(0, 1.0, 0), (5, 1.0, 0), (0, 0.7, 0), (6, 0.8, 0), (0, 0.9, 0.3)]
)
def test_samples_follow_transformers_distribution(top_k, top_p, min_p):
    scores = filtered = 2 * torch.randn(1, 12)
    warpers = [hf.TemperatureLogitsWarper(1.5), hf.TopKLogitsWarper(top_k or 12)]
    for warper in (*warpers, hf.TopPLogitsWarper(top_p), hf.MinPLogitsWarper(min_p)):
        filtered = warper(None, filtered)
    options = GenerationOptions(
        do_sample=True, temperature=1.5, top_k=top_k, top_p=top_p, min_p=min_p
    )
    drawn = torch.tensor([next_token(scores[0].numpy(), options) for _ in range(4000)])
    shares, expected = drawn.bincount(minlength=12) / 4000, filtered[0].softmax(0)
    assert torch.equal(shares > 0, expected > 0)
    torch.testing.assert_close(shares, expected, atol=0.025, rtol=0)


def test_a_seed_repeats_a_sample():
    served = llama()[1]  # Building it sets the seed.

    def sample(seed):
        torch.manual_seed(seed)
        return served.generate(prompt(1, 4), do_sample=True, min_new_tokens=20).tolist()

    assert sample(1) == sample(1) != sample(2)


def test_a_seed_for_one_call_leaves_the_global_generator_alone():
    served, state = llama()[1], torch.get_rng_state()
    first, second, other = (
        served.generate(prompt(1, 4), do_sample=True, min_new_tokens=20, seed=seed).tolist()
        for seed in (1, 1, 2)
    )
    assert first == second != other and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(("start", "end"), [(9, 10), (7, 11), (4, 7), (0, 3)])
def test_stop_strings_mean_what_they_do_in_transformers(start, end):
    (model, served, _), ids, tokenizer = llama(), prompt(2, 6), byte_tokenizer()
    whole = model.generate(ids, min_new_tokens=20)
    options = {"stop_strings": ["never", tokenizer.decode(whole[0, start:end])]}
    actual = served.generate(ids, **options, tokenizer=tokenizer)
    assert torch.equal(actual, model.generate(ids, **options, tokenizer=tokenizer))
    assert start == 0 or not actual[0, end:].any()


def test_openais_penalties_count_only_generated_tokens():
    (model, served, _), ids = llama(), prompt(1, 6)

    def penalize(tokens, scores):
        counts = tokens[0, 6:].bincount(minlength=50)
        return scores - 0.5 * (counts > 0) - 1.5 * counts

    expected = model.generate(ids, min_new_tokens=20, logits_processor=[penalize])
    actual = served.generate(ids, min_new_tokens=20, presence_penalty=0.5, frequency_penalty=1.5)
    assert torch.equal(actual, expected)
    assert not torch.equal(actual, served.generate(ids, min_new_tokens=20))


@pytest.mark.parametrize("window", [None, 300])
@torch.no_grad()
def test_logits_do_not_depend_on_the_other_requests_in_any_bit(window, monkeypatch):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "max_position_embeddings": 400}
    model = causal("mistral", **sizes, head_dim=32, sliding_window=window, vocab_size=128)
    monkeypatch.setattr(decoding_probe, "_MAX_TOKENS", 64)
    served, lengths = eager(asp.quantize(model), 400), (390, 3, 140, 17, 260)
    texts = [prompt(length, seed=length).tolist() for length in lengths]

    def scored(batch, step_tokens):
        monkeypatch.setattr(decoder, "_MAX_STEP_TOKENS", step_tokens)
        outputs = [torch.zeros(len(text), 128) for text in batch]
        waiting = [Scoring(x, y, torch.arange(len(x))) for x, y in zip(batch, outputs, strict=True)]
        loop, joined = decoder.Decoder(served._export, max_running=3), []
        while waiting or joined:  # One more request joins at every step, and the cache grows.
            loop.set_requests(joined := joined + [waiting.pop() for _ in waiting[:1]])
            loop.step()
            joined = [request for request in joined if not request.is_finished]
        return outputs

    alone = [scored([text], 512)[0] for text in texts]
    assert alone[0].any(dim=1).all()
    assert all(map(torch.equal, scored(texts, 37), alone))
    assert torch.equal(scored(texts[:1], 1)[0], alone[0])


def test_a_request_that_fails_or_overflows_leaves_the_others_alone():
    served = llama()[1]
    expected = served.generate(prompt(1, 5), min_new_tokens=20)[0].tolist()

    def run(inputs):
        tokens = inputs[0].tolist()
        if tokens[-4:] == [1] * 4:
            raise RuntimeError("it fails.")
        if [2, 2] in map(list, itertools.pairwise(tokens)) and inputs[4] is loop._cache.tensors[0]:
            raise ValueError(kv_cache.OVERFLOW)
        return served._export.run(inputs)

    loop = decoder.Decoder(served._export._replace(run=run), max_running=3)
    options = served.options(min_new_tokens=20)
    requests = good, large, bad = [
        Generation(tokens, options, 20, None, None, len(tokens))
        for tokens in (expected[:5], [2, 2, 7], [1] * 4)
    ]
    loop.set_requests(requests)
    while not all(request.is_finished for request in requests):
        loop.step()
    assert (good.tokens, good.error, large.error) == (expected, None, None)
    assert len(large.new_tokens) == 20 and str(bad.error) == "it fails."


def test_a_chat_runs_only_its_new_tokens():
    model, served, steps = llama()
    served._previous.clear()  # Other tests share this model, and have left their cache in it.
    options, ids = {"max_new_tokens": 3, "min_new_tokens": 3}, prompt(1, 10)
    for turn, first_step in [(None, 10), (prompt(1, 6, seed=1), 7), (prompt(1, 2), 3)]:
        ids = ids if turn is None else torch.cat([ids, turn], 1)
        steps.clear()
        expected, ids = model.generate(ids, **options), served.generate(ids, **options)
        assert torch.equal(ids, expected) and steps == [first_step, 1, 1]
    ids[0, 5] = 3 + (ids[0, 5] == 3)  # an edit to its past
    for first_step in (ids.shape[1] - 5, 1):
        steps.clear()
        assert torch.equal(served.generate(ids, **options), model.generate(ids, **options))
        assert steps[0] == first_step


def test_a_batchs_cache_is_freed_without_a_garbage_collection(request):
    export, caches = llama()[1]._export, []

    def run(inputs):
        caches.append(weakref.ref(inputs[4]))
        return export.run(inputs)

    served = generation.ExportedLanguageModel(export._replace(run=run))
    request.addfinalizer(gc.enable)
    gc.disable()
    served.generate(prompt(2, 4), max_new_tokens=2), served(prompt(1, 4))
    assert caches and all(cache() is None for cache in caches)


def test_two_chats_that_take_turns_each_keep_their_cache():
    cache, system = kv_cache.SlabCache([(1, 8, 8)], torch.float32, 999, max_slabs=2), [1] * 9
    reused = []
    for user, length in [(2, 100), (3, 100), (2, 200), (3, 200), (4, 100), (3, 300)]:
        slab = cache.take(chat := system + [user] * length)
        reused.append(len(slab.tokens))
        slab.tokens, slab.is_free = chat, True
    assert reused == [0, 0, 109, 109, 9, 209]


def test_a_long_prompt_runs_in_parts(monkeypatch):
    monkeypatch.setattr(decoder, "_MAX_STEP_TOKENS", 8)
    (model, served, steps), ids = llama(), prompt(2, 21, seed=5)
    steps.clear()
    assert torch.equal(served.generate(ids), model.generate(ids)) and max(steps) == 8


def test_padding_on_the_right_is_left_out():
    (_, served, _), ids = llama(), prompt(2, 9)
    mask, options = torch.arange(9) < torch.tensor([[5], [9]]), {"min_new_tokens": 20}
    alone = served.generate(ids[:1, :5], **options)
    assert torch.equal(served.generate(ids, mask, **options)[0, 9:], alone[0, 5:])


def test_a_streamer_gets_what_transformers_gives_it_and_may_fail():
    class Streamer(list):
        def put(self, tokens):
            self.append(tokens.tolist())

        def end(self):
            self.append("end")

    class Failing(Streamer):
        def put(self, tokens):
            if tokens.dim() == 1:
                raise KeyboardInterrupt

    (model, served, _), ids, (own, theirs) = llama(), prompt(1, 5, seed=9), (Streamer(), Streamer())
    with pytest.raises(KeyboardInterrupt):
        served.generate(ids, streamer=(failing := Failing()))
    served.generate(ids, streamer=own), model.generate(ids, streamer=theirs)
    assert own == theirs and failing == ["end"]


def test_threads_do_not_share_a_cache():
    (model, served, _), results = llama(), {}
    prompts = [torch.cat([prompt(1, 4), prompt(1, 3, seed=at)], 1) for at in range(6)]
    threads = [
        threading.Thread(target=lambda ids=ids: results.update({ids: served.generate(ids)}))
        for ids in prompts
    ]
    for action in ("start", "join"):
        for thread in threads:
            getattr(thread, action)()
    assert all(torch.equal(results[ids], model.generate(ids)) for ids in prompts)


@pytest.mark.parametrize(("length", "new"), [(44, 4), (47, 1), (48, 1)])
def test_it_stops_at_max_length_and_says_so(length, new):
    (model, served, _), ids = llama(), prompt(1, length)
    with pytest.warns(UserWarning, match="max_length of 48"):
        actual = served.generate(ids, min_new_tokens=20)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert torch.equal(actual, served.generate(ids, max_new_tokens=new, min_new_tokens=new))
    assert torch.equal(actual, model.generate(ids, max_new_tokens=new, min_new_tokens=new))


@pytest.mark.parametrize(
    ("arguments", "error", "cause"),
    [
        ({"seed": 1.5}, ValueError, "seed must be an integer"),
        ({"stop_strings": ["a", ""]}, ValueError, "non-empty strings"),
        ({"stop_strings": "a"}, ValueError, "holds no tokenizer"),
        ({"return_dict_in_generate": True}, TypeError, "neutral value, False"),
        ({"input_ids": [[3]]}, TypeError, "tensor of integers"),
        ({"input_ids": torch.ones(1, 3)}, TypeError, "float32"),
        ({"input_ids": prompt(3)}, ValueError, r"\[batch, tokens\]"),
        ({"input_ids": prompt(1, 0)}, ValueError, r"\[batch, tokens\]"),
        ({"input_ids": prompt(1, 49)}, ValueError, "49 tokens.*48"),
        ({"input_ids": torch.tensor([[3, 50]])}, ValueError, "50 is outside"),
        ({"input_ids": torch.tensor([[-1]])}, ValueError, "-1 is outside"),
        ({"attention_mask": torch.ones(1, 2)}, ValueError, "attention_mask"),
        ({"attention_mask": torch.full((1, 3), 2)}, ValueError, "only 1"),
        ({"attention_mask": torch.zeros(1, 3)}, ValueError, "all padding"),
        ({"num_beams": 2}, TypeError, "no option 'num_beams'"),
        ({"temprature": 2}, TypeError, "Did you mean 'temperature'"),
        ({"max_new_tokens": 0}, ValueError, "max_new_tokens"),
        ({"max_new_tokens": 2.5}, ValueError, "max_new_tokens"),
        ({"max_length": 3}, ValueError, "Set max_new_tokens"),
        ({"do_sample": True, "temperature": 0}, ValueError, "do_sample=False"),
        ({"top_p": float("nan")}, ValueError, "top_p"),
        ({"top_k": -1}, ValueError, "top_k"),
        ({"repetition_penalty": 0}, ValueError, "repetition_penalty"),
        ({"eos_token_id": "."}, ValueError, "eos_token_id"),
        ({"suppress_tokens": 3}, ValueError, "suppress_tokens"),
        ({"bad_words_ids": [3]}, ValueError, "bad_words_ids"),
        ({"forced_eos_token_id": 50, "max_new_tokens": 1}, ValueError, "outside the vocabulary"),
        ({"streamer": print}, TypeError, "put and end"),
    ],
)
def test_bad_input_names_its_cause(arguments, error, cause):
    with pytest.raises(error, match=cause):
        llama()[1].generate(**{"input_ids": prompt(1, 3), **arguments})


@pytest.mark.parametrize(
    ("kind", "more", "max_length", "cause"),
    [
        ("bloom", {}, 16, "AttentionInterface"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, 16, "passes between its tokens"),
        ("gpt_oss", {"num_local_experts": 4}, 16, "sinks"),
        ("gpt2", {}, 49, "48 positions"),
    ],
)
def test_a_model_that_the_cache_cannot_serve_is_refused(kind, more, max_length, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        asp.export(causal(kind, **more), tmp_path / "model.pt2", max_length=max_length)
    assert not list(tmp_path.iterdir())
