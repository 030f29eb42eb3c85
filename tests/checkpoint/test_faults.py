import itertools
import json
import os
import random
import resource
import shutil
import signal
import threading

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import assert_same_state, mlp, pruned, snapshot

import asp
from asp.folders import convert

ONE, MANY = "1GB", 3000


def model(seed):
    return pruned(mlp(seed, width=128))


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def loaded_seed(folder):
    state = snapshot(asp.load_compressed(mlp(9, 128), folder))
    (seed,) = [
        s for s in range(3) if all(map(torch.equal, state.values(), snapshot(model(s)).values()))
    ]
    return seed


class Killed(BaseException):
    pass


@pytest.mark.parametrize(("old", "new"), list(itertools.product([ONE, MANY], repeat=2)))
def test_a_save_killed_at_any_step_leaves_one_whole_checkpoint(tmp_path, monkeypatch, old, new):
    asp.save_compressed(model(2), tmp_path / "clean", max_shard_size=new)
    seen = []
    for steps in itertools.count():
        folder, left = tmp_path / str(steps), iter(range(steps))
        asp.save_compressed(model(0), folder, max_shard_size=old)
        (folder / "mine.safetensors").write_text("the user's")

        def mortal(function, left=left):
            def call(*args, **kwargs):
                if next(left, None) is None:
                    raise Killed
                return function(*args, **kwargs)

            return call

        with monkeypatch.context() as patch:
            for name in ("replace", "rename", "unlink"):
                patch.setattr(os, name, mortal(getattr(os, name)))
            patch.setattr(shutil, "rmtree", lambda *_, **__: None)  # the dead do not tidy up
            try:
                asp.save_compressed(model(1), folder, max_shard_size=new)
                survived = True
            except Killed:
                survived = False
        seen.append(loaded_seed(folder))

        asp.save_compressed(model(2), folder, max_shard_size=new)
        assert loaded_seed(folder) == 2
        assert len(names(folder)) == len(names(tmp_path / "clean")) + 1
        assert (folder / "mine.safetensors").read_text() == "the user's"
        if survived:
            break
    assert seen == sorted(seen) and (seen[0], seen[-1]) == (0, 1)


def test_a_full_disk_leaves_the_previous_checkpoint(tmp_path):
    asp.save_compressed(model(0), tmp_path)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4000, limits[1]))
    try:
        with pytest.raises(OSError, match=f"cannot write to {tmp_path}"):
            asp.save_compressed(model(1), tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert loaded_seed(tmp_path) == 0
    assert names(tmp_path) == ["model.safetensors"]


def rewrite(folder, tensors=(), **metadata):
    file = folder / json.loads(index_of(folder).read_text())["weight_map"]["2.weight"]
    with safe_open(file, "pt") as handle:
        metadata = {**handle.metadata(), **metadata}
    content = {key: each.clone() for key, each in load_file(file).items()}
    for suffix, change in dict(tensors).items():
        content["2.weight" + suffix] = change(content["2.weight" + suffix])
    save_file(content, file, {key: each for key, each in metadata.items() if each is not None})
    return file


def index_of(folder):
    return folder / "model.safetensors.index.json"


def redirect(folder, name):
    index = json.loads(index_of(folder).read_text())
    index["weight_map"]["2.weight"] = name
    index_of(folder).write_text(json.dumps(index))


def shape(*sizes):
    return {"_asp_shape": lambda _: torch.tensor(sizes)}


FAULTS = {
    "truncated": (lambda f: os.truncate(file := rewrite(f), file.stat().st_size - 9), "truncated"),
    "missing shard": (lambda f: rewrite(f).unlink(), "is missing"),
    "too few values": (lambda f: rewrite(f, {"": lambda v: v[1:].clone()}), "keeps 512.*511"),
    "too many bits": (lambda f: rewrite(f, {"_asp_bitmask": lambda b: b | 15}), "bitmask keeps"),
    "other values": (lambda f: rewrite(f, {"": torch.neg}), "fails its checksum"),
    "huge shape": (lambda f: rewrite(f, shape(2**31, 2**31)), "declares the shape"),
    "negative shape": (lambda f: rewrite(f, shape(-8, -128)), "declares the shape"),
    "newer version": (lambda f: rewrite(f, asp_version="6"), "version '6'.*Upgrade asp"),
    "no version": (lambda f: rewrite(f, asp_version=None), "version, is missing"),
    "damaged notes": (lambda f: rewrite(f, asp_notes="[]"), "metadata is damaged"),
    "parent folder": (lambda f: redirect(f, "../x.safetensors"), "outside its folder"),
    "absolute path": (lambda f: redirect(f, str(rewrite(f))), "outside its folder"),
    "backslashes": (lambda f: redirect(f, "..\\x.safetensors"), "outside its folder"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_damage_is_named_and_the_model_is_left_alone(tmp_path, fault):
    asp.save_compressed(model(0), tmp_path, max_shard_size=MANY)
    damage, message = FAULTS[fault]
    damage(tmp_path)
    target = model(1)
    with pytest.raises((ValueError, FileNotFoundError), match=message) as caught:
        asp.load_compressed(target, tmp_path)
    assert f"{tmp_path}/model" in str(caught.value)
    if fault != "truncated":  # safetensors cannot open such a file, so only the file is named.
        assert ("'0.bias" if fault == "missing shard" else "'2.weight") in str(caught.value)
    assert_same_state(target, snapshot(model(1)))
    torch.testing.assert_close(asp.get_masks(target), asp.get_masks(model(1)))


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs", b"\x02" + bytes(7) + b"[]"])
def test_a_file_that_is_no_safetensors_is_named(tmp_path, content):
    (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(ValueError, match=r"model.safetensors is .*not a safetensors file"):
        asp.load_compressed(mlp(), tmp_path)


def test_files_follow_the_umask(tmp_path):
    asp.save_compressed(model(0), tmp_path)
    (tmp_path / "plain").touch()
    assert (tmp_path / "model.safetensors").stat().st_mode == (tmp_path / "plain").stat().st_mode


@pytest.mark.parametrize("size", [ONE, MANY])
def test_a_changed_byte_is_refused_or_harmless(tmp_path, size):
    saved, chance, refused = model(0), random.Random(0), 0
    asp.save_compressed(saved, tmp_path, max_shard_size=size)
    target = model(0)
    for _ in range(500):
        file = chance.choice(sorted(tmp_path.iterdir()))
        damaged = bytearray(whole := file.read_bytes())
        reach = chance.choice([len(whole), min(len(whole), 700)])  # the header is the harder part
        damaged[chance.randrange(reach)] ^= chance.choice([1, 2, 32, chance.randrange(1, 256)])
        file.write_bytes(damaged)
        try:
            asp.load_compressed(target, tmp_path)
        except (ValueError, FileNotFoundError):
            refused += 1
        assert_same_state(target, snapshot(saved))
        torch.testing.assert_close(asp.get_masks(target), asp.get_masks(saved))
        file.write_bytes(whole)
    assert refused > 400


@pytest.mark.parametrize("shard", [0, -1])
def test_a_shard_of_another_save_is_refused(tmp_path, shard):
    for seed in (0, 1):
        asp.save_compressed(model(seed), tmp_path / str(seed), max_shard_size=MANY)
    shutil.copy(sorted((tmp_path / "0").glob("*.safetensors"))[shard], tmp_path / "1")
    with pytest.raises(ValueError, match="not from the same save"):
        loaded_seed(tmp_path / "1")


def test_a_load_during_saves_gets_one_of_the_models(tmp_path):
    models, target, loads = [model(0), model(1)], model(2), 0
    asp.save_compressed(models[0], tmp_path)

    def save():
        for at in range(90):
            asp.save_compressed(models[at % 2], tmp_path, max_shard_size=[ONE, MANY, MANY][at % 3])

    (saver := threading.Thread(target=save)).start()
    while saver.is_alive():
        state, loads = snapshot(asp.load_compressed(target, tmp_path)).values(), loads + 1
        assert any(all(map(torch.equal, state, snapshot(each).values())) for each in models)
    assert loads


def test_converting_in_place_keeps_metadata_mode_and_foreign_dtypes(tmp_path):
    file, raw = tmp_path / "model.safetensors", torch.arange(512).view(8, 64).byte()
    odd = (torch.float8_e8m0fnu, torch.float4_e2m1fn_x2)
    tensors = snapshot(model(0)) | {str(each): (raw * (raw < 9)).view(each) for each in odd}
    save_file(tensors, file, {"licence": "MIT"})
    file.chmod(0o600)
    for step, size in ((convert.compress, 3000), (convert.decompress, 10**9)):
        step(tmp_path, tmp_path, size)
        for shard in tmp_path.glob("*.safetensors"):
            with safe_open(shard, "pt") as handle:
                assert handle.metadata()["licence"] == "MIT"
            assert shard.stat().st_mode & 0o777 == 0o600
    for key, each in load_file(file).items():
        assert each.dtype == tensors[key].dtype
        assert torch.equal(each.view(torch.uint8), tensors[key].view(torch.uint8))
