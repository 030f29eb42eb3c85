"""Run the kernels' tests under AddressSanitizer, and the ARM build under emulation.

This needs Debian's packages g++, g++-aarch64-linux-gnu and qemu-user, or their equivalents.
"""

import os
import runpy
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
SOURCES = CHECKOUT / "csrc"
ARM_COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
SANITIZED_TESTS = (
    "tests/ops/test_kernels.py",
    "tests/ops/test_quantized_kernels.py",
    "tests/ops/test_attention.py",
    "tests/ops/test_cached_attention.py",
    "tests/ops/test_layer_norm.py",
    "tests/ops/test_ops.py",
    "tests/ops/test_format_table.py",
    "tests/formats/test_bitmask.py",
    "tests/permutation/test_search.py",
)


def check_with_sanitizer(folder: Path) -> None:
    """Build a copy of the checkout in `folder` with AddressSanitizer, and test its kernels.

    That build emulates AVX-VNNI's one instruction, so that any CPU with AVX2 tests those kernels.
    """
    for name in ("asp", "csrc", "tests"):
        shutil.copytree(CHECKOUT / name, folder / name, ignore=shutil.ignore_patterns("*.so"))
    for name in ("setup.py", "setup.cfg", "pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(CHECKOUT / name, folder)
    flags = dict.fromkeys(("CFLAGS", "CXXFLAGS", "LDFLAGS"), "-fsanitize=address")
    flags["CPPFLAGS"] = "-DASP_EMULATE_AVX_VNNI"
    build = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
    subprocess.run(build, cwd=folder, env={**os.environ, **flags}, check=True)
    (extension,) = folder.glob("asp/*.so")
    assert b"__asan_report" in extension.read_bytes(), "the build ignored the sanitizer"

    libraries = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    runtime = {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": "detect_leaks=0"}
    tests = [sys.executable, "-m", "pytest", "-q", "--capture=sys", *SANITIZED_TESTS]
    subprocess.run(tests, cwd=folder, env={**os.environ, **runtime}, check=True)


def check_on_arm(folder: Path) -> None:
    """Cross-compile the kernels and check_arm.cpp into `folder`, and run that under emulation.

    The torch and Python bindings are only checked for compile errors.
    """
    setup = runpy.run_path(str(CHECKOUT / "setup.py"))
    compile = [ARM_COMPILER, *setup["FLAGS"], "-Wall", "-Werror", "-DASP_ARM", f"-I{SOURCES}"]
    binding = [
        f"-I{sysconfig.get_path('include')}",
        "-fsyntax-only",
        *SOURCES.glob("bindings/*.cpp"),
    ]
    subprocess.run([*compile, *binding], check=True)
    builds = [*setup["PORTABLE"], *setup["BUILDS"]["ASP_ARM"]]
    sources = set(SOURCES.rglob("*.cpp")) - set(SOURCES.glob("bindings/*"))
    for source, name, flags in builds:
        table, built = f"-DASP_KERNELS={source.stem}_{name}", folder / f"{source.stem}_{name}.o"
        subprocess.run([*compile, *flags, table, "-c", CHECKOUT / source, "-o", built], check=True)
        sources = sources - {CHECKOUT / source} | {built}
    driver, program = Path(__file__).with_name("check_arm.cpp"), folder / "check_arm"
    subprocess.run([*compile, "-static", *sources, driver, "-o", program], check=True)
    subprocess.run([EMULATOR, "-cpu", "max", program], check=True)


def main() -> None:
    if missing := [tool for tool in ("g++", ARM_COMPILER, EMULATOR) if not shutil.which(tool)]:
        sys.exit(f"these programs are not installed: {', '.join(missing)}.\n{__doc__}")
    for check in (check_on_arm, check_with_sanitizer):
        with tempfile.TemporaryDirectory() as folder:
            check(Path(folder))


if __name__ == "__main__":
    main()
