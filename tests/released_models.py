"""The models in tests/released/golden. Its pickles name these classes, so do not change them."""

import transformers
from torch import nn


class Saveable(nn.Sequential):
    """A model with its own `save_pretrained`, which asp guards once the model is packed."""

    def __init__(self):
        super().__init__(nn.Conv2d(16, 24, 3), nn.Flatten(), nn.Linear(96, 32), nn.Linear(32, 16))

    def save_pretrained(self, folder):
        return folder

    def generate(self, x):
        return self(x)


class Wrapper(nn.Module):
    """Wraps a transformers model, so that its checkpoint has the `names` note."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, ids):
        return self.inner(ids)


def gpt2():
    sizes = {"n_embd": 32, "n_layer": 1, "n_head": 2, "vocab_size": 48, "n_positions": 16}
    config = transformers.GPT2Config(**sizes, bos_token_id=1, eos_token_id=1)
    return transformers.GPT2LMHeadModel(config).eval()
