"""A transformers Llama on llama.cpp, quantized by llama.cpp itself. It needs `llama-cpp`."""

import contextlib
import ctypes
import functools
import json
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

_BATCH = 512  # llama.cpp's default


def write_gguf(model: Any, path: Path, tokenizer: Any = None) -> None:
    """Write the model as a float32 GGUF file. llama.cpp's server needs SmolLM2's `tokenizer`."""
    import gguf

    config, writer = model.config, gguf.GGUFWriter(path, "llama")
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none" if tokenizer is None else "gpt2")
    if tokenizer is not None:
        ids, kinds = range(config.vocab_size), gguf.TokenType
        added, bpe = tokenizer.added_tokens_decoder, tokenizer.backend_tokenizer.to_str()
        writer.add_tokenizer_pre("smollm")
        writer.add_token_list(tokenizer.convert_ids_to_tokens(list(ids)))
        writer.add_token_types([kinds.CONTROL if id in added else kinds.NORMAL for id in ids])
        writer.add_token_merges(list(map(" ".join, json.loads(bpe)["model"]["merges"])))
        writer.add_bos_token_id(tokenizer.bos_token_id)
        writer.add_eos_token_id(tokenizer.eos_token_id)
        writer.add_add_bos_token(False)
        writer.add_chat_template(tokenizer.chat_template)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in model.named_parameters():
        if "q_proj" in name or "k_proj" in name:  # llama.cpp's RoPE pairs adjacent features.
            weight = (
                weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
            )
        writer.add_tensor(names.get_name(name, (".weight",)), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@torch.no_grad()
def importance_matrix(model: Any, batches: list) -> dict[str, Tensor]:
    """Return the mean square of each linear's inputs in the blocks, as llama-imatrix would."""
    import gguf

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    found: dict[str, Any] = {}

    def record(name: str, _: Any, inputs: tuple[Tensor]) -> None:
        found[name] = found.get(name, 0) + inputs[0].square().mean(dim=(0, 1)) / len(batches)

    with contextlib.ExitStack() as hooks:
        for name, layer in model.model.named_modules(prefix="model"):
            if isinstance(layer, torch.nn.Linear):
                hook = functools.partial(record, f"{names.get_name(name)}.weight")
                hooks.enter_context(layer.register_forward_pre_hook(hook))
        for batch in batches:
            model.model(**batch, use_cache=False)
    return found


def quantize(floats: Path, kind: str, importance: dict[str, Tensor]) -> Path:
    """Have llama.cpp write the GGUF file in a format such as "Q4_0", and return the new file."""
    import llama_cpp as api

    api.llama_log_set(_silence(api), None)
    api.llama_backend_init()
    path, how = floats.with_suffix(f".{kind}.gguf"), api.llama_model_quantize_default_params()
    how.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{kind}")
    entries = [
        (name.encode(), np.ctypeslib.as_ctypes(values.numpy()), len(values))
        for name, values in importance.items()
    ]
    # An entry without a name ends the array.
    how.imatrix = (api.llama_model_imatrix_data * (len(entries) + 1))(*entries)
    assert not api.llama_model_quantize(bytes(floats), bytes(path), ctypes.byref(how))
    return path


class LlamaCpp:
    """A bare loop over llama.cpp's C API, so that no sampler or Python wrapper is timed."""

    def __init__(self, path: Path, length: int, flash_attention: bool) -> None:
        import llama_cpp as api

        self._api = api
        model = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
        options = api.llama_context_default_params()
        options.n_ctx, options.flash_attn_type = length, int(flash_attention)
        options.n_threads = options.n_threads_batch = torch.get_num_threads()
        self._context = api.llama_init_from_model(model, options)
        self._vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model))
        self._batch = api.llama_batch_init(_BATCH, 0, 1)

    def generate(self, ids: Tensor, new_tokens: int) -> list[int]:
        tokens, cached = ids[0].tolist(), 0
        self._forget()
        for _ in range(new_tokens):
            for start in range(cached, len(tokens), _BATCH):
                logits = self._decode(tokens[start : start + _BATCH], start, 1)
            cached = len(tokens)
            tokens.append(int(logits.argmax()))
        return tokens

    def logits(self, ids: Tensor) -> Tensor:
        self._forget()
        return torch.tensor(self._decode(ids[0].tolist(), 0, ids.shape[1]))[None]

    def _forget(self) -> None:
        self._api.llama_memory_clear(self._api.llama_get_memory(self._context), False)

    def _decode(self, tokens: list[int], start: int, wanted: int) -> np.ndarray:
        batch = self._batch
        batch.n_tokens = len(tokens)
        for at, token in enumerate(tokens):
            batch.token[at], batch.pos[at] = token, start + at
            batch.n_seq_id[at], batch.seq_id[at][0] = 1, 0
            batch.logits[at] = at >= len(tokens) - wanted
        assert not self._api.llama_decode(self._context, batch)
        logits = self._api.llama_get_logits(self._context)
        return np.ctypeslib.as_array(logits, (wanted, self._vocabulary))


_callbacks: list[Any] = []  # Keeps alive the callbacks that C code points to.


def _silence(api: Any) -> Any:
    _callbacks.append(api.llama_log_callback(lambda *_: None))
    return _callbacks[-1]
