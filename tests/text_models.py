"""Tiny text models with tokenizers, for the tests of exports and of the server."""

import torch
import transformers as hf
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules

SIZES = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "vocab_size": 12, "initializer_range": 0.2}
TEXTS = ["a b c d e", "b", "e d a"]
TAGS = {"id2label": {0: "O", 1: "B-X", 2: "I-X"}}


def tiny(kind, **more):
    torch.manual_seed(0)
    return kind(kind.config_class(**SIZES | more)).eval().requires_grad_(False)


def saved_encoder(folder, kind=hf.BertModel, **more):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcde"]
    tokenizer = hf.BertTokenizer(vocab={word: id for id, word in enumerate(words)})
    tokenizer.model_max_length = more.get("max_position_embeddings", tokenizer.model_max_length)
    for part in (tiny(kind, **more), tokenizer):
        part.save_pretrained(folder)
    return str(folder)


def embedder(folder, kind=hf.BertModel, **more):
    encoder = modules.Transformer(saved_encoder(folder, kind, **more), max_seq_length=24)
    width = encoder.get_embedding_dimension()
    parts = [encoder, modules.Pooling(width), modules.Normalize()]
    return SentenceTransformer(modules=parts, prompts={"query": "c c "}, device="cpu")


def random_texts(count, longest, seed=0):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(1, longest + 1, (count,), generator=generator).tolist()
    letters = (torch.randint(5, (length,), generator=generator) for length in lengths)
    return [" ".join("abcde"[index] for index in row) for row in letters]
