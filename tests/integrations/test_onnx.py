import onnx
import onnxruntime
import pytest
import torch
from support import pruned
from tiny_models import inputs_for, tiny
from torch import nn

import asp


class Logits(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids):
        return self.model(ids).logits


def small():
    norm = nn.BatchNorm2d(8)  # which the exporter folds into the convolution
    nn.init.uniform_(norm.weight, -1, 1)
    layers = [nn.Conv2d(8, 8, 3), norm, nn.ReLU(), nn.Flatten(), nn.Linear(32, 12)]
    return nn.Sequential(*layers), torch.randn(2, 8, 4, 4)


def bert():
    model = tiny("bert")
    return Logits(model), inputs_for(model)["input_ids"]


def exported(model, x, path, dynamo):
    torch.onnx.export(model.eval(), (x,), path, dynamo=dynamo, verbose=False, input_names=["x"])
    return onnx.load(path).graph


@pytest.mark.parametrize(("build", "dynamo"), [(small, True), (small, False), (bert, True)])
def test_the_export_is_the_dense_graph_with_constant_sparse_weights(build, dynamo, tmp_path):
    model, x = build()
    dense = exported(model, x, tmp_path / "dense.onnx", dynamo)
    graph = exported(pruned(model), x, tmp_path / "sparse.onnx", dynamo)
    assert [node.op_type for node in graph.node] == [node.op_type for node in dense.node]

    arrays = (onnx.numpy_helper.to_array(proto) for proto in graph.initializer)
    weights = [torch.tensor(a) for a in arrays if a.ndim > 1 and a.dtype == "float32"]
    halved = [weight for weight in weights if asp.calculate_density(weight) == 0.5]
    assert len(halved) == len(asp.get_masks(model))
    assert all(asp.check_sparsity(weight) or asp.check_sparsity(weight.T) for weight in halved)

    (y,) = onnxruntime.InferenceSession(tmp_path / "sparse.onnx").run(None, {"x": x.numpy()})
    torch.testing.assert_close(torch.from_numpy(y), model(x))
