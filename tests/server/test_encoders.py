"""The routes for encoders, and the limits and guards of any server. No model here is compiled."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
import torch
import transformers as hf
from sentence_transformers import CrossEncoder
from servers import server_thread, wait_until
from text_models import TAGS, TEXTS, embedder, random_texts, saved_encoder
from uncompiled_export import skip_compiling

import asp
from asp.cli.main import main
from asp.runtime import archive
from asp.server import protocol

EMBED, KEY = "/v1/embeddings", "s3cret-key"


def exported(folder):
    assert main(["export", str(folder), "--out", f"{folder}.pt2"]) == 0
    return folder.with_suffix(".pt2")


@pytest.fixture(scope="module")
def embedding(tmp_path_factory):
    """The original embedder, its export, and a list of functions to call before each run of it."""
    folder, hooks = tmp_path_factory.mktemp("embedder"), []
    (model := embedder(folder / "bert")).save(str(folder / "model"))
    with pytest.MonkeyPatch.context() as patch:
        skip_compiling(patch)
        export = archive.read(path := exported(folder / "model"))

    def run(inputs):
        for hook in hooks:
            hook(inputs[0])
        return export.run(inputs)

    return model, path, export._replace(run=run), hooks


@pytest.fixture
def serve(embedding, monkeypatch):
    monkeypatch.setattr(archive, "read", lambda _: embedding[2])
    yield lambda **settings: server_thread(embedding[1], **settings)
    embedding[3].clear()


@pytest.fixture(scope="module")
def client(embedding):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(archive, "read", lambda _: embedding[2])
        with server_thread(embedding[1]) as client:
            patch.undo()
            yield client


def vectors(client, texts, **options):
    result = client.openai.embeddings.create(model="any", input=texts, **options)
    assert [item.index for item in result.data] == list(range(len(result.data)))
    return np.array([item.embedding for item in result.data]), result


def test_embeddings_are_those_of_encode(embedding, client, tmp_path):
    (tmp_path / "a.png").touch()
    odd = ["", str(tmp_path / "a.png"), f"http://127.0.0.1:{client.port}/a.png", "\0 é"]
    model, texts = embedding[0], random_texts(150, longest=40) + odd
    for options in ({}, {"encoding_format": "float"}):
        actual, result = vectors(client, texts, **options)
        np.testing.assert_allclose(actual, model.encode(texts), atol=1e-5)
    tokens = sum(map(len, model.tokenizer(texts, truncation=True)["input_ids"]))
    assert (result.usage.prompt_tokens, result.usage.total_tokens) == (tokens, tokens)
    actual = vectors(client, "a b", dimensions=8, extra_body={"prompt_name": "query"})[0]
    expected = model.encode_query(["a b"])[:, :8]
    np.testing.assert_allclose(actual, expected / np.linalg.norm(expected), atol=1e-5)
    assert [card.id for card in client.openai.models.list()] == [result.model] == ["tiny"]
    assert client.openai.models.retrieve("tiny").id == "tiny"
    assert client.metric('asp_tokens_total{kind="prompt"}') >= 2 * tokens


@pytest.mark.parametrize(
    ("path", "body", "headers", "status", "cause"),
    [
        (EMBED, '{"input": ', {}, 400, "Invalid JSON"),
        (EMBED, b'{"input": "\xff"}', {}, 400, "Invalid JSON"),
        (EMBED, '{"input": "\\ud800"}', {}, 400, "Invalid JSON"),
        (EMBED, "[" * 100_000, {}, 400, "recursion limit"),
        (EMBED, "[]", {}, 400, "object"),
        (EMBED, {}, {}, 400, "input: Field required"),
        (EMBED, {"input": []}, {}, 400, "at least 1"),
        (EMBED, {"input": ["a"] * 2049}, {}, 400, "at most 2048"),
        (EMBED, {"input": [[1, 2]]}, {}, 400, "Token ids"),
        (
            EMBED,
            {"input": [{"image": "a.png"}]},
            {},
            400,
            "input.0: Input should be a valid string",
        ),
        (EMBED, {"input": ["a", "a " * 8193]}, {}, 400, "a a ' is over the limit of 8,192"),
        (EMBED, {"input": "a", "dimension": 3}, {}, 400, "Did you mean 'dimensions'"),
        (EMBED, {"input": "a", "dimensions": 33}, {}, 400, "at most 32"),
        (EMBED, {"input": "a", "prompt_name": "x"}, {}, 400, "query"),
        (EMBED, "", {"Content-Length": str(9 << 20)}, 413, "8 MiB"),
        (EMBED, {"input": "a"}, {"Content-Type": "text/plain"}, 415, "application/json"),
        (EMBED, {"input": "a"}, {"Origin": "http://localhost:3000"}, 403, "web pages"),
        ("/v1/models", None, {"Host": "rebound.example"}, 403, "Host"),
        ("/v1/models/other", None, {}, 404, "tiny"),
        ("/v1/chat/completions", {}, {}, 404, "does not fit the model. It answers at /v1/embed"),
        (EMBED, None, {}, 405, "POST"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_is_told_the_cause(client, path, body, headers, status, cause):
    found, content = client.send(path, body, headers)
    assert found == status and cause in content["error"]["message"], content
    assert client.send(EMBED, {"input": "a " * 8192, "user": None})[0] == 200


def test_a_body_without_a_stated_length_has_the_same_limit(client):
    status, content = client.send(EMBED, iter([b" " * (8 << 20), b"{}"]))
    assert status == 413 and "8 MiB" in content["error"]["message"]


def test_a_stalled_upload_gives_up_its_place(serve, monkeypatch):
    monkeypatch.setattr(protocol, "MAX_STALL_SECONDS", 0.5)
    with serve(max_queue=1) as client:
        assert client.send(EMBED, "{", {"Content-Length": "100"})[0] == 408
        assert client.send(EMBED, {"input": "a"})[0] == 200


def test_a_key_guards_everything_but_the_health_check(serve):
    with serve(key=KEY) as client:
        for wrong in ("", "Bearer", f"Bearer {KEY}x", f"Basic {KEY}", "Bearer é"):
            paths = ("/health", "/metrics", "/v1/models", "/nowhere")
            statuses = [client.send(path, None, {"Authorization": wrong})[0] for path in paths]
            assert statuses == [200, 401, 401, 401]
        with pytest.raises(openai.AuthenticationError):
            client.openai.with_options(api_key="x").embeddings.create(model="", input="a")
        assert client.send(EMBED, {"input": "a"}, {"Host": "models.example"})[0] == 200


def test_waiting_requests_share_a_batch_and_a_full_queue_refuses(embedding, serve, caplog):
    (model, _, _, hooks), batches, may_run = embedding, [], threading.Event()
    secret = "confidential"

    def hook(ids):
        batches.append(len(ids))
        assert may_run.wait(120)
        if (ids[:, 1:] == 1).any():  # The unknown token.
            raise RuntimeError(secret)

    with serve(max_queue=6) as client, ThreadPoolExecutor(6) as pool:
        hooks.append(hook)
        results = [pool.submit(client.send, EMBED, {"input": "a"})]
        wait_until(lambda: batches)
        results += [pool.submit(client.send, EMBED, {"input": x}) for x in (*TEXTS, secret)]
        leaving = client.start(EMBED, {"input": ["b"] * 9})
        wait_until(lambda: client.metric("asp_requests_in_progress") == 6)
        with pytest.raises(openai.RateLimitError, match="busy with 6"):
            vectors(client, "a")
        assert client.send("/health")[0] == 200
        leaving.close()
        wait_until(lambda: client.metric("asp_requests_in_progress") == 5)
        may_run.set()
        *good, (status, _) = (result.result() for result in results)
    actual = [content["data"][0]["embedding"] for _, content in good]
    np.testing.assert_allclose(actual, model.encode(["a", *TEXTS]), atol=1e-5)
    # The batch that fails is run again one text at a time.
    assert status == 500 and batches == [1, 4, 1, 1, 1, 1]
    assert "RuntimeError" in caplog.text and secret not in caplog.text


def test_a_reranker_answers_in_coheres_form(tmp_path, monkeypatch):
    skip_compiling(monkeypatch)
    folder = saved_encoder(tmp_path / "model", hf.BertForSequenceClassification, num_labels=1)
    expected = CrossEncoder(folder, device="cpu").rank("a b", TEXTS)[:2]
    body = {"query": "a b", "documents": [TEXTS[0], *({"text": text} for text in TEXTS[1:])]}
    with server_thread(exported(tmp_path / "model")) as client:
        _, content = client.send("/v1/rerank", {**body, "top_n": 2, "return_documents": True})
        assert client.send("/v2/rerank", body)[1]["results"][2].keys() == {
            "index",
            "relevance_score",
        }
        assert client.send("/v1/classify", {"input": "a"})[0] == 200
    assert content["usage"]["total_tokens"] == 24 and content["results"] == [
        {
            "index": hit["corpus_id"],
            "relevance_score": pytest.approx(hit["score"], abs=1e-5),
            "document": {"text": TEXTS[hit["corpus_id"]]},
        }
        for hit in expected
    ]


def test_a_cross_encoder_with_several_labels_gives_what_predict_does(tmp_path, monkeypatch):
    skip_compiling(monkeypatch)
    folder = saved_encoder(tmp_path / "bert", hf.BertForSequenceClassification, **TAGS)
    (model := CrossEncoder(folder, device="cpu", max_length=6)).save(str(tmp_path / "model"))
    with server_thread(exported(tmp_path / "model")) as client:
        _, content = client.send("/v1/classify", {"input": {"text": "a b", "text_pair": "c d e"}})
        assert client.send("/v1/classify", {"input": "a"})[0] == 400
    expected = model.predict(("a b", "c d e"), apply_softmax=True)
    assert list(content["data"][0]["scores"].values()) == pytest.approx(expected, abs=1e-5)


def test_a_classifier_labels_texts_and_pairs(tmp_path, monkeypatch):
    skip_compiling(monkeypatch)
    options = {**TAGS, "max_position_embeddings": 32}
    folder = saved_encoder(tmp_path / "model", hf.BertForSequenceClassification, **options)
    inputs = [*TEXTS, "c " * 50, {"text": "a", "text_pair": "d e"}]
    pipeline = hf.pipeline("text-classification", folder, top_k=None, truncation=True)
    with server_thread(exported(tmp_path / "model")) as client:
        _, content = client.send("/v1/classify", {"input": inputs})
    assert content["usage"]["total_tokens"] == 7 + 3 + 5 + 32 + 6
    for actual, expected in zip(content["data"], pipeline(inputs), strict=True):
        assert (actual["label"], actual["score"]) == (
            expected[0]["label"],
            max(actual["scores"].values()),
        )
        assert actual["scores"] == pytest.approx(
            {x["label"]: x["score"] for x in expected}, abs=1e-5
        )


def test_a_tagger_reads_all_of_a_long_text(tmp_path, monkeypatch):
    skip_compiling(monkeypatch)
    options = {**TAGS, "max_position_embeddings": 32}
    folder = saved_encoder(tmp_path / "model", hf.BertForTokenClassification, **options)
    texts = [*TEXTS, "", "a b c d e " * 20]
    pipeline = hf.pipeline("token-classification", folder, aggregation_strategy="simple", stride=8)
    with server_thread(exported(tmp_path / "model")) as client:
        _, content = client.send("/v1/classify", {"input": texts})
        assert client.send("/v1/classify", {"input": {"text": "a", "text_pair": "b"}})[0] == 400
    assert content["data"][-1]["entities"][-1]["end"] > 150
    for actual, text in zip(content["data"], texts, strict=True):
        expected = [x | {"score": pytest.approx(x["score"], abs=1e-5)} for x in pipeline(text)]
        assert actual["entities"] == expected


def test_a_server_that_cannot_start_says_why_in_one_line(tmp_path, monkeypatch, capsys):
    monkeypatch.delenv("ASP_API_KEY", raising=False)
    skip_compiling(monkeypatch)
    asp.export(torch.nn.Linear(4, 4), plain := tmp_path / "plain.pt2", torch.ones(4))
    saved_encoder(tmp_path / "model", hf.BertForQuestionAnswering)
    answering = exported(tmp_path / "model")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for arguments, cause in [
            ([plain, "--port", taken.getsockname()[1]], "already in use"),
            ([plain, "--host", "0.0.0.0"], "needs an API key"),
            ([plain, "--host", ""], "needs an API key"),
            ([plain, "--api-key", ""], "an API key must"),
            ([plain], "holds no tokenizer"),
            ([answering], "holds a BertForQuestionAnswering"),
            ([tmp_path / "model"], "asp export MODEL"),
        ]:
            capsys.readouterr()
            assert main(["serve", "--port", "0", *map(str, arguments)]) == 1
            message = capsys.readouterr().err
            assert cause in message and message.count("\n") == 1
