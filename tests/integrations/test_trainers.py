import lightning
import peft
import pytest
import torch
import transformers as hf
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from support import assert_on_masks, assert_same_state, batch, loss_of, mlp, pruned, rows, snapshot
from tiny_models import inputs_for, tiny

import asp
from asp.hf import SparsityCallback, mask_lora

POLICIES = {
    "fixed": lambda: None,
    "RigL": lambda: asp.RigL(update={"freq": 2}),
    "SRSTE": lambda: asp.SRSTE(decay=0.01),
}
each_policy = pytest.mark.parametrize("policy", POLICIES.values(), ids=POLICIES)


@pytest.fixture(autouse=True)
def fresh_accelerate():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def trainer(model, folder, policy=None, **options):
    rows = torch.cat([inputs_for(model, seed)["input_ids"] for seed in range(12)])
    arguments = hf.TrainingArguments(
        folder,
        max_steps=6,
        save_steps=3,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        learning_rate=1e-2,
        warmup_steps=2,
        use_cpu=True,
        disable_tqdm=True,
        report_to=[],
        **options,
    )
    data = [{"input_ids": row, "labels": row} for row in rows]
    return hf.Trainer(model, arguments, train_dataset=data, callbacks=[SparsityCallback(policy)])


def assert_valid(model):
    layers = [row for row in asp.summary(model).to_dict()["layers"] if row["masked"]]
    assert layers and all(row["valid"] and row["pattern"] == "2:4" for row in layers)


@each_policy
@pytest.mark.parametrize("is_pruned_again", [True, False])
def test_the_trainer_keeps_masks_and_resumes_exactly(policy, is_pruned_again, tmp_path):
    asp.set_excluded_layers(model := tiny("llama"), ["*.0.mlp.up_proj"])
    masks = asp.get_masks(pruned(model))
    trainer(model, tmp_path, policy()).train()
    assert_valid(model)
    moved = any(not torch.equal(masks[name], new) for name, new in asp.get_masks(model).items())
    assert moved == (policy() is not None)

    resumed = tiny("llama", seed=1)
    if is_pruned_again:
        asp.prune_model(resumed, layers=list(masks))
    trainer(resumed, tmp_path / "again", policy()).train(str(tmp_path / "checkpoint-3"))
    assert_same_state(resumed, snapshot(model))
    torch.testing.assert_close(asp.get_masks(resumed), asp.get_masks(model))
    assert "excluded" in rows(resumed)["model.layers.0.mlp.up_proj.weight"]["skipped"]


def test_the_callback_refuses_adapters_that_are_not_masked(tmp_path):
    model = peft.get_peft_model(pruned(tiny("llama")), peft.LoraConfig(task_type="CAUSAL_LM"))
    with pytest.raises(ValueError, match="mask_lora"):
        trainer(model, tmp_path).train()
    trainer(mask_lora(model), tmp_path).train()
    assert_valid(model.merge_and_unload())


def test_the_callback_refuses_a_dense_model_and_a_wrong_policy(tmp_path):
    with pytest.raises(ValueError, match="no masks to keep"):
        trainer(tiny("llama"), tmp_path).train()
    with pytest.raises(TypeError, match="policy must be"):
        SparsityCallback("RigL")


@each_policy
@pytest.mark.parametrize("is_decorated_first", [True, False])
def test_accelerate_accumulates_and_resumes(policy, is_decorated_first, tmp_path):
    def job(seed):
        accelerator, model = Accelerator(cpu=True, gradient_accumulation_steps=2), pruned(mlp(seed))
        optimizer = torch.optim.AdamW(model.parameters(), 0.05)
        if is_decorated_first:
            asp.decorate(optimizer, policy())
        model, optimizer = accelerator.prepare(model, optimizer)
        return accelerator, model, asp.decorate(optimizer, policy())

    def train(accelerator, model, optimizer, steps):
        for step in steps:
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model, *batch(step)))
                optimizer.step()
                optimizer.zero_grad()

    first, second = job(0), job(1)
    train(*first, range(6))
    first[0].save_state(tmp_path)
    second[0].load_state(tmp_path)
    for run in (first, second):
        train(*run, range(6, 12))
    assert_valid(first[1])
    assert_same_state(second[1], snapshot(first[1]))
    assert second[2].state_dict()["state"][0].get("asp_step") == (policy() and 6)


class Task(lightning.LightningModule):
    def __init__(self, seed, policy):
        super().__init__()
        self.net, self.policy = pruned(mlp(seed)), policy

    def training_step(self, pair):
        return loss_of(self.net, *pair)

    def configure_optimizers(self):
        return asp.decorate(torch.optim.AdamW(self.parameters(), 0.05), self.policy)


def fit(task, epochs, folder, **options):
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    runner = lightning.Trainer(
        max_epochs=epochs,
        accelerator="cpu",
        accumulate_grad_batches=2,
        gradient_clip_val=1,
        default_root_dir=folder,
        **dict.fromkeys(quiet, False),
    )
    pairs = torch.utils.data.DataLoader([batch(step) for step in range(6)], batch_size=None)
    runner.fit(task, pairs, **options)
    return runner


@each_policy
@pytest.mark.filterwarnings("ignore:::lightning")
def test_lightning_keeps_masks_and_resumes_exactly(policy, tmp_path):
    straight, first, second = (Task(seed, policy()) for seed in (0, 0, 1))
    fit(straight, 2, tmp_path)
    fit(first, 1, tmp_path).save_checkpoint(tmp_path / "last.ckpt")
    fit(second, 2, tmp_path, ckpt_path=tmp_path / "last.ckpt")
    assert_valid(straight)
    assert_same_state(second, snapshot(straight))


@pytest.mark.filterwarnings("ignore:::lightning")
def test_lightnings_wrapper_can_be_decorated(tmp_path):
    class Late(Task):
        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.05)

        def on_train_start(self):
            asp.decorate(self.optimizers())

    task = Late(0, None)
    masks = asp.get_masks(task)
    saved = fit(task, 1, tmp_path).optimizers[0].state_dict()
    assert_on_masks(task, masks)
    assert "asp_mask" in saved["state"][0]
