import gc

import cuda_doubles
import pytest
import torch
from hypothesis import HealthCheck, settings

from asp import _native
from asp.backends import autotune
from asp.formats import table
from asp.layers import registry

# Importing and tracing allocate millions of long-lived objects. At Python's default threshold, the
# garbage collector takes a sizeable share of the suite's time.
gc.set_threshold(100_000)

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")

INSTRUCTION_SETS = [
    "avx512_vnni_bf16",
    "avx512_vnni",
    "avx512",
    "avx_vnni",
    "avx2",
    "neon_dot",
    "portable",
]
AVAILABLE_INSTRUCTION_SETS = _native.extension.instruction_sets() if _native.extension else []


def pytest_terminal_summary(terminalreporter):
    absent = [name for name in INSTRUCTION_SETS if name not in AVAILABLE_INSTRUCTION_SETS]
    terminalreporter.write_line(f"Kernels not tested, as this CPU lacks them: {', '.join(absent)}")


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """The libraries hold a million objects, which every full collection and search would visit."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def tuning_folder(tmp_path_factory):
    """Tests neither read nor write the user's own decisions."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ASP_CACHE_DIR", str(tmp_path_factory.mktemp("tuning")))
        yield


@pytest.fixture
def untuned(monkeypatch, tmp_path):
    """No decision has been made yet. Gives the folder that they go to."""
    monkeypatch.setattr(autotune, "_decisions", {})
    monkeypatch.setattr(autotune, "_failures", {})
    monkeypatch.setenv("ASP_CACHE_DIR", str(tmp_path / "tuning"))
    return tmp_path / "tuning"


@pytest.fixture(autouse=True)
def fresh_process_state(monkeypatch, tuning_folder):
    torch.manual_seed(0)
    torch.compiler.reset()
    monkeypatch.setattr(registry, "_registry", dict(registry._registry))


@pytest.fixture(params=AVAILABLE_INSTRUCTION_SETS or ["none"])
def instruction_set(request):
    """Runs a test on each instruction set that this CPU has."""
    assert _native.missing is None, _native.missing
    previous = _native.instruction_set
    _native.use_instruction_set(request.param)
    yield request.param
    _native.use_instruction_set(previous)


@pytest.fixture
def packings(monkeypatch):
    """The shape of each weight that gets packed, as it happens."""
    shapes, pack = [], table.pack

    def counting_pack(weight, *args):
        shapes.append(tuple(weight.shape))
        return pack(weight, *args)

    monkeypatch.setattr(table, "pack", counting_pack)
    return shapes


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="fail, and not skip, without a CUDA device")


@pytest.fixture(params=["doubles", pytest.param("cuda", marks=pytest.mark.cuda)])
def gpu(request, monkeypatch, untuned):
    """A real GPU, or the CPU posing as one. It counts the calls that reach cuSPARSELt."""
    if request.param == "doubles":
        yield from cuda_doubles.installed(monkeypatch)
    else:
        if not (request.config.getoption("--gpu") or torch.cuda.is_available()):
            pytest.skip("needs a CUDA device")
        yield cuda_doubles.counting(monkeypatch, "cuda")
