"""Install asp outside the checkout, in each way that users do, and run the README's example.

    python tools/check_install.py [wheel] [sdist] [git] [no-compiler]

Each way gets a new virtual environment, which borrows torch from the current one.
"""

import argparse
import os
import re
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
WAYS = ("wheel", "sdist", "git", "no-compiler")
CHECKS = """
import importlib.metadata, subprocess, sys
assert asp.__file__.startswith(sys.prefix), asp.__file__
assert importlib.metadata.distribution("asp-sparsity").entry_points.names >= {"asp"}
assert asp.check_sparsity(model[0].weight)
asp.save_compressed(model, "out")
assert "2:4" in subprocess.check_output([f"{sys.prefix}/bin/asp", "inspect", "out"], text=True)
with torch.no_grad():
    torch.testing.assert_close(torch.compile(model, backend="asp")(x), model(x))
"""
WITH_KERNELS = """
with torch.no_grad():
    torch.testing.assert_close(asp.compile(model, kernels="sparse")(x), model(x))
assert asp.summary(model).to_dict()["layers"][0]["kernel"].startswith("sparse")
"""
WITHOUT_KERNELS = """
layer = asp.summary(model).to_dict()["layers"][0]
assert layer["kernel"] == "dense" and "C++ compiler" in layer["kernel_reason"], layer
"""


def run(*command: str | Path, **options: object) -> None:
    done = subprocess.run(command, capture_output=True, text=True, **options)
    if done.returncode:
        sys.exit(f"{done.stdout}{done.stderr}\nfailed: {' '.join(map(str, command))}")


def check(way: str, dist: Path, folder: Path) -> None:
    environment = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor")}
    environment.pop("PYTHONPATH", None)
    if way == "no-compiler":
        environment.update(CC="no-such-compiler", CXX="no-such-compiler")
    source = f"git+{CHECKOUT.as_uri()}"
    if way != "git":
        source = str(next(dist.glob("*.whl" if way == "wheel" else "*.tar.gz")))

    venv.create(folder, with_pip=True)
    python = folder / "bin" / "python"
    run(python, "-m", "pip", "install", "--no-deps", "--no-cache-dir", source, env=environment)
    (site,) = folder.glob("lib/python*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    example = re.findall(r"```python\n(.*?)```", (CHECKOUT / "README.md").read_text(), re.DOTALL)[0]
    script = folder / "example.py"
    script.write_text(
        example + CHECKS + (WITHOUT_KERNELS if way == "no-compiler" else WITH_KERNELS)
    )
    run(python, script, cwd=folder, env=environment)
    print(f"{way}: installs and runs")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("ways", nargs="*", help=f"of {', '.join(WAYS)}; all by default")
    ways = parser.parse_args().ways or WAYS
    if not set(ways) <= set(WAYS):
        parser.error(f"choose among {', '.join(WAYS)}")
    with tempfile.TemporaryDirectory() as scratch:
        dist = Path(scratch, "dist")
        run(sys.executable, "-m", "build", "--outdir", dist, CHECKOUT)  # the wheel from the sdist
        for way in ways:
            check(way, dist, Path(scratch, way))


if __name__ == "__main__":
    main()
