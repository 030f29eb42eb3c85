"""What asp does and says where its kernels or its libraries fall short."""

import runpy
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import setuptools

from asp import _native


def in_a_new_process(program, *arguments):
    done = subprocess.run(
        [sys.executable, "-c", program, *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


@pytest.fixture
def free_threaded(monkeypatch):
    usual = sysconfig.get_config_var
    monkeypatch.setattr(sysconfig, "get_config_var", lambda n: n == "Py_GIL_DISABLED" or usual(n))


def test_free_threaded_python_installs_without_the_kernels_and_is_told(free_threaded, monkeypatch):
    calls = []
    monkeypatch.setattr(setuptools, "setup", lambda **options: calls.append(options))
    monkeypatch.chdir(Path(__file__).parents[1])
    runpy.run_path("setup.py", run_name="__main__")
    assert calls == [{}]
    assert "free-threaded" in _native._remedy()


def test_windows_is_not_told_to_install_a_compiler(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "win32")
        advice = _native._remedy()
    assert "WSL" in advice and "GCC" not in advice


def test_kernels_that_have_no_pool_say_so():
    program = """
import importlib.util as util, sys, torch
torch.set_num_threads(2)
kernels = util.module_from_spec(util.spec_from_file_location("asp._C", sys.argv[1]))
register = kernels.register_ops
kernels.register_ops = lambda *args: register(*args) and False
sys.modules["asp._C"] = kernels
import asp
"""
    assert "run on one thread" in in_a_new_process(program, _native.extension.__file__)


def test_an_old_transformers_spoils_only_its_own_models(tmp_path):
    program = """
import sys, torch, transformers.modeling_utils
sys.modules["transformers"].__version__ = "4.57.1"
import asp
asp.prune_model(layer := torch.nn.Linear(32, 32))
asp.save_compressed(layer, sys.argv[1])
asp.load_compressed(layer, sys.argv[1])
try:
    import asp.hf
except ImportError as error:
    print(error)
"""
    assert "4.57.1 is installed: pip install --upgrade" in in_a_new_process(program, tmp_path)
