"""Install asp outside the checkout, in each way that users do, and run the main job.

    python tools/check_install.py [wheel] [sdist] [git] [no-compiler]

Each way gets a new virtual environment, which borrows torch from the current one. On Linux the
wheel goes through auditwheel first. It then runs where there is no compiler.
"""

import argparse
import os
import subprocess
import sys
import sysconfig
import tempfile
import venv
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
WAYS = ("wheel", "sdist", "git", "no-compiler")


def run(*command: str | Path, **options: object) -> None:
    done = subprocess.run(command, capture_output=True, text=True, **options)
    if done.returncode:
        sys.exit(f"{done.stdout}{done.stderr}\nfailed: {' '.join(map(str, command))}")


def audited(wheel: Path) -> Path:
    """auditwheel refuses a wheel that needs libraries or symbols beyond a manylinux tag's."""
    if sys.platform != "linux":
        return wheel
    folder = wheel.parent / "audited"
    with_patchelf = f"{sysconfig.get_path('scripts')}{os.pathsep}{os.environ['PATH']}"
    repair = ["-m", "auditwheel", "repair", "--wheel-dir", folder, wheel]
    run(sys.executable, *repair, env={**os.environ, "PATH": with_patchelf})
    (repaired,) = folder.glob("*manylinux*.whl")
    print(repaired.name)
    return repaired


def check(way: str, dist: Path, folder: Path) -> None:
    environment = {**os.environ, "TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor")}
    environment.pop("PYTHONPATH", None)
    if way in ("wheel", "no-compiler"):
        environment.update(CC="no-such-compiler", CXX="no-such-compiler", PATH=str(folder / "bin"))
    source: str | Path = f"git+{CHECKOUT.as_uri()}"
    if way != "git":
        source = audited(*dist.glob("*.whl")) if way == "wheel" else next(dist.glob("*.tar.gz"))

    venv.create(folder, with_pip=True)
    python = folder / "bin" / "python"
    run(python, "-m", "pip", "install", "--no-deps", "--no-cache-dir", source, env=environment)
    (site,) = folder.glob("lib/python*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    flags = ["--without-kernels"] * (way == "no-compiler")
    run(python, CHECKOUT / "tools" / "main_job.py", *flags, cwd=folder, env=environment)
    print(f"{way}: installs and runs")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("ways", nargs="*", help=f"of {', '.join(WAYS)}; all by default")
    ways = parser.parse_args().ways or WAYS
    if not set(ways) <= set(WAYS):
        parser.error(f"choose among {', '.join(WAYS)}")
    with tempfile.TemporaryDirectory() as scratch:
        dist = Path(scratch, "dist")
        run(
            sys.executable, "-m", "build", "--outdir", dist, CHECKOUT
        )  # The wheel comes from the sdist.
        for way in ways:
            check(way, dist, Path(scratch, way))


if __name__ == "__main__":
    main()
