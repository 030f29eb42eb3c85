"""Train a small 2:4 Llama on the bytes of a text file, under FSDP2.

    torchrun --standalone --nproc-per-node 2 examples/train_fsdp.py TEXT_FILE --out run

To resume training, run it again with a larger --steps. The sparse model is saved in run/model.
"""

import argparse
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import asp

BATCH, WINDOW = 8, 64


def sharded_llama(device: str) -> torch.nn.Module:
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=344,
        num_hidden_layers=2,
        num_attention_heads=4,
    )
    model = transformers.LlamaForCausalLM(config)
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    for module in [*model.model.layers, model]:
        fully_shard(module, mesh=mesh)
    return model


def training_state(model: torch.nn.Module, optimizer: torch.optim.Optimizer, step: int) -> dict:
    # The optimizer's state includes the pruning masks.
    model_state, optimizer_state = get_state_dict(model, optimizer)
    return {"model": model_state, "optimizer": optimizer_state, "step": step}


def resume(model: torch.nn.Module, optimizer: torch.optim.Optimizer, folder: Path) -> int:
    """Load the checkpoint in `folder`, if there is one, and return the step to start from."""
    if not (folder / ".metadata").exists():
        return 0
    state = training_state(model, optimizer, step=0)
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
    return state["step"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("text", type=Path)
    parser.add_argument("--out", type=Path, default="run")
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    text = torch.tensor(list(options.text.read_bytes()))
    if len(text) < WINDOW:
        parser.error(f"{options.text} has fewer than {WINDOW} bytes")
    windows = text.unfold(0, WINDOW, 1)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    dist.init_process_group("nccl" if device == "cuda" else "gloo")
    rank, model = dist.get_rank(), sharded_llama(device)
    # Call this even when resuming, because a checkpoint loads only into masks that already exist.
    asp.prepare(model)
    optimizer = asp.decorate(torch.optim.AdamW(model.parameters(), 3e-3), asp.SRSTE())

    start = resume(model, optimizer, options.out / "resume")
    for step in range(start, options.steps):
        generator = torch.Generator().manual_seed(step * dist.get_world_size() + rank)
        ids = windows[torch.randint(len(windows), (BATCH,), generator=generator)].to(device)
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0 and (step % 50 == 0 or step == options.steps - 1):
            print(f"step {step}: loss {loss.item():.3f}", flush=True)

    state = training_state(model, optimizer, max(start, options.steps))
    dcp.save(state, checkpoint_id=options.out / "resume")
    # Every rank must make these two calls, because they gather the sharded weights.
    asp.save_compressed(model, options.out / "model")
    summary = asp.summary(model)
    if rank == 0:
        print(summary)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
