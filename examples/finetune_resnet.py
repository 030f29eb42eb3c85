"""Fine-tune a pretrained ResNet-18 on Fashion-MNIST, prune it to 2:4, and fine-tune it again.

This needs timm and Debian's package dataset-fashion-mnist, and it downloads the pretrained model.
"""

import tempfile
from pathlib import Path

import fashion_mnist
import timm
import torch
import torch.nn.functional as F
from fashion_mnist import Data

import asp

SAMPLES = 6400  # Of the 60,000 training images, so that the example takes minutes on two cores.
SIZE = 48  # The 28×28 images are enlarged to this width and height.


def as_rgb_images(data: Data, count: int) -> Data:
    """Return the first `count` samples, as enlarged images with three channels."""
    images = F.interpolate(data.images[:count].view(-1, 1, 28, 28), SIZE, mode="bilinear")
    return Data(images.expand(-1, 3, -1, -1), data.labels[:count])


def resnet(is_pretrained: bool) -> torch.nn.Module:
    torch.manual_seed(0)
    return timm.create_model("resnet18.a1_in1k", pretrained=is_pretrained, num_classes=10)


def fine_tune(model: torch.nn.Module, data: Data, epochs: int) -> None:
    optimizer = asp.decorate(torch.optim.AdamW(model.parameters(), 2e-3))
    for _ in fashion_mnist.train(model.train(), optimizer, data, epochs, seed=0):
        pass
    model.eval()


def main() -> None:
    options = fashion_mnist.parse_options(__doc__, epochs=2, has_seeds=False)
    train = as_rgb_images(fashion_mnist.load(options.data, "train"), SAMPLES)
    test = as_rgb_images(fashion_mnist.load(options.data, "t10k"), 2000)

    model = resnet(is_pretrained=True)
    fine_tune(model, train, options.epochs)
    print(f"dense: {fashion_mnist.accuracy(model, test):.1%}")

    asp.prune_model(model, permute=True, example_inputs=train.images[:2])
    print(f"pruned: {fashion_mnist.accuracy(model, test):.1%}")
    fine_tune(model, train, options.epochs)
    with tempfile.TemporaryDirectory() as folder:
        asp.save_compressed(model, folder)
        size = sum(file.stat().st_size for file in Path(folder).iterdir())
        model = asp.load_compressed(resnet(is_pretrained=False), folder).eval()
    accuracy = fashion_mnist.accuracy(asp.compile(model), test)
    print(asp.summary(model))
    share = size / sum(tensor.nbytes for tensor in model.state_dict().values())
    print(f"fine-tuned, reloaded and compiled: {accuracy:.1%}, in {share:.0%} of the dense size")


if __name__ == "__main__":
    main()
