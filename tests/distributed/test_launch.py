"""Runs the `ranks_*.py` files, which are tests too, in two processes."""

import subprocess
import sys
from pathlib import Path

from support import torchrun


def test_on_two_ranks():
    files = sorted(Path(__file__).parent.glob("ranks_*.py"))
    # pytest's default capture would swallow the message of a crash in native code.
    output = torchrun("-m", "pytest", "-xq", "--capture=sys", "-p", "no:cacheprovider", *files)
    assert output.count(" passed") == 2
    assert "skipped" not in output


def test_asp_imports_and_prunes_without_torch_distributed(tmp_path):
    program = """
import sys, torch, torch._dynamo
torch.distributed.is_available = lambda: False
for name in [key for key in sys.modules if key.startswith("torch.distributed.")]:
    sys.modules[name] = None  # importing it now raises
for name in ("is_initialized", "get_world_size", "broadcast", "all_reduce"):
    delattr(torch.distributed, name)
import asp
model = torch.nn.Linear(8, 4)
asp.prune_model(model)
optimizer = asp.decorate(torch.optim.SGD(model.parameters(), 0.1), asp.SET(update=None))
model(torch.ones(8)).sum().backward()
optimizer.step()
optimizer.load_state_dict(optimizer.state_dict())
asp.save_compressed(model, "out")
assert asp.check_sparsity(asp.load_compressed(torch.nn.Linear(8, 4), "out").weight)
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
