"""`asp serve` on a compiled language model, as a process of its own, through OpenAI's client."""

import contextlib
import signal
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch
import transformers as hf
from servers import server_process, wait_until
from support import pruned
from tiny_models import byte_tokenizer

import asp

CHAT, COMPLETE, KEY = "/v1/chat/completions", "/v1/completions", "s3cret-key"
HELLO = [{"role": "system", "content": "Hi"}, {"role": "user", "content": "Café"}]
LENGTH = 60_000  # The model has no end token, so an answer without a limit takes minutes.


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 128,
        "intermediate_size": 128,
        "num_hidden_layers": 2,
        "vocab_size": 257,
    }
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": LENGTH}
    config = hf.LlamaConfig(**sizes, **heads, initializer_range=0.3, eos_token_id=None)
    model = hf.LlamaForCausalLM(config).eval()
    model.lm_head.weight.data[94:] = 0  # It writes only ASCII.
    file = tmp_path_factory.mktemp("chat") / "tiny.pt2"
    asp.export(asp.quantize(pruned(model)), file, max_length=LENGTH, tokenizer=byte_tokenizer())
    return file


@pytest.fixture(scope="module")
def client(path):
    with server_process(path, "--max-batch", 4, key=KEY) as client:
        yield client


@pytest.fixture(scope="module")
def alone(path):
    """Returns the text that `generate` gives for a chat or a prompt, and the prompt's length."""
    model = asp.load_exported(path)

    def answer(prompt, count, **options):
        encode = model.tokenizer if isinstance(prompt, str) else model.tokenizer.apply_chat_template
        more = {} if isinstance(prompt, str) else {"add_generation_prompt": True}
        ids = encode(prompt, return_tensors="pt", **more)["input_ids"]
        output = model.generate(ids, max_new_tokens=count, **options)
        return model.tokenizer.decode(
            output[0, ids.shape[1] :], skip_special_tokens=True
        ), ids.shape[1]

    return answer


def chat(client, messages=HELLO, **options):
    return client.openai.chat.completions.create(model="any", messages=messages, **options)


def test_a_chat_is_answered_whole_or_streamed(client, alone):
    expected, prompt_tokens = alone(HELLO, 12)
    parts = [{"role": "developer", "content": "Hi"}]
    parts.append({"role": "user", "content": [{"type": "text", "text": "Café"}]})
    result = chat(client, parts, max_completion_tokens=12, frequency_penalty=0, tools=[])
    (choice,), usage = result.choices, result.usage
    assert (choice.message.role, choice.message.content) == ("assistant", expected)
    assert (result.object, result.model, choice.finish_reason) == (
        "chat.completion",
        "tiny",
        "length",
    )
    assert (usage.prompt_tokens, usage.completion_tokens) == (prompt_tokens, 12)
    assert usage.total_tokens == prompt_tokens + 12
    *chunks, last = chat(client, max_tokens=12, stream=True, stream_options={"include_usage": True})
    choices = [chunk.choices[0] for chunk in chunks]
    assert [choice.delta.content for choice in choices] == ["", *expected]
    assert choices[0].delta.role == "assistant" and (last.choices, last.usage) == ([], usage)
    assert [choice.finish_reason for choice in choices] == [None] * 12 + ["length"]
    assert chat(client, [*HELLO, choice.message.model_dump(), HELLO[1]], max_tokens=1).choices


def test_a_stop_string_is_left_out(client, alone):
    whole = alone(HELLO, 12)[0]
    stop, options = whole[5:8], {"max_tokens": 12}
    (choice,) = chat(client, stop=stop, **options).choices
    assert (choice.message.content, choice.finish_reason) == (whole[: whole.index(stop)], "stop")
    chunks = chat(client, stop=["never", stop], stream=True, **options)
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == choice.message.content


def test_completions_take_several_prompts_and_a_seed(client, alone):
    options = {"model": "any", "prompt": ["One", "Two"], "n": 2, "seed": 7, "temperature": 3}
    result = client.openai.completions.create(**options)
    texts = [choice.text for choice in result.choices]
    sampling = {"do_sample": True, "temperature": 3, "seed": 7}
    assert texts[::2] == [alone(prompt, 16, **sampling)[0] for prompt in ("One", "Two")]
    assert len(set(texts)) == 4 and result.usage.total_tokens == 6 + 4 * 16
    streamed = [""] * 4
    for chunk in client.openai.completions.create(**options, stream=True):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == texts
    other = client.openai.completions.create(**options | {"seed": 8})
    assert set(texts).isdisjoint(choice.text for choice in other.choices)


def test_concurrent_requests_get_the_answers_that_they_get_alone(client, alone):
    def prompt(index):
        return [{"role": "user", "content": f"{index % 5} " * (index * 37 % 400)}]

    def ask(index):
        result = chat(client, prompt(index), max_tokens=5 + index, temperature=2, seed=index)
        return result.choices[0].message.content

    with ThreadPoolExecutor(12) as pool:
        answers = list(pool.map(ask, range(36)))
    options = {"do_sample": True, "temperature": 2}
    assert answers == [alone(prompt(i), 5 + i, **options, seed=i)[0] for i in range(36)]


@pytest.mark.parametrize("streams", [True, False])
def test_clients_that_leave_free_their_slots(client, streams):
    def in_progress():
        return client.metric("asp_requests_in_progress")

    connections = [client.start(CHAT, {"messages": HELLO, "stream": streams}) for _ in range(4)]
    wait_until(lambda: in_progress() == 4)
    before = client.metric("asp_requests_per_step_count")
    wait_until(lambda: client.metric("asp_requests_per_step_count") > before + 20)
    with contextlib.closing(client.start(CHAT, {"messages": HELLO, "max_tokens": 2})) as waiting:
        wait_until(lambda: in_progress() == 5)
        for connection in connections:
            connection.close()
        assert waiting.getresponse().status == 200
    wait_until(lambda: in_progress() == 0)
    assert client.metric('asp_tokens_total{kind="completion"}') < LENGTH


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"messages": []}, "messages"),
        ({"messages": HELLO[::-1]}, "chat template refuses"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "only text"),
        ({"messages": [{"role": "user", "content": "x" * LENGTH}]}, "context of 60,000"),
        ({"messages": [{"role": "user", "content": "x" * 4_000_000}]}, "context of 60,000"),
        ({"extra_body": {"chat_template": "{{ 1 }}"}}, "unknown option 'chat_template'"),
        ({"response_format": {"type": "json_object"}}, "response_format: this server does not"),
        ({"logprobs": True}, "logprobs"),
        ({"logprobs": 0}, "logprobs"),
        ({"extra_body": {"repetition_penalty": 1e-50}}, "repetition_penalty"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"top_p": 2, "stream": True}, "top_p must be between 0 and 1"),
        ({"temperature": "hot"}, "temperature"),
        ({"seed": 2**70}, "seed"),
        ({"stop": [""]}, "stop"),
        ({"n": 129}, "128"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_option_is_named(client, options, cause):
    with pytest.raises(openai.BadRequestError, match=cause):
        chat(client, **{"max_tokens": 1} | options)


def test_an_empty_prompt_and_an_embedding_are_refused(client):
    with pytest.raises(openai.BadRequestError, match="empty"):
        client.openai.completions.create(model="any", prompt="")
    with pytest.raises(openai.NotFoundError, match=COMPLETE):
        client.openai.embeddings.create(model="any", input="a")


@pytest.mark.parametrize("workers", [1, 2])
def test_sigterm_finishes_the_requests_under_way_and_nothing_is_logged(path, alone, workers):
    with server_process(path, "--workers", workers, key=KEY) as client:
        for _ in range(8):
            assert (
                client.send(f"{COMPLETE}?{KEY}", {"prompt": "Private", "max_tokens": 1})[0] == 200
            )
        served = f'asp_requests_total{{route="{COMPLETE}",status="200"}}'
        wait_until(lambda: client.metric(served) == 8)
        chunks = chat(client, max_tokens=1500, stream=True)
        client.process.send_signal(signal.SIGTERM)
        assert "".join(chunk.choices[0].delta.content for chunk in chunks) == alone(HELLO, 1500)[0]
        output = client.process.communicate(timeout=120)[0]
    assert client.process.returncode == 0
    assert not any(text in output for text in (KEY, "Private", "Café", "Traceback")), output
