"""Builds asp._C, the CPU kernels. If that fails, asp still installs, and uses dense kernels."""

import os
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("csrc")
FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=fast", "-fvisibility=hidden", f"-I{SOURCES}"]
FLAGS += ["-fno-strict-aliasing", "-fno-wrapv"]
FLAGS += ["-Wno-uninitialized"]  # GCC 12 warns about its own intrinsics.
AVX2 = ["-mavx2", "-mfma", "-mbmi2", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
KERNELS, DOT_KERNELS = (SOURCES / "core" / f"{name}.cpp" for name in ("kernels", "dot_kernels"))
# Each build is (source file, instruction set, compiler flags). Every platform gets the PORTABLE
# builds, and those that BUILDS lists under the macro for its architecture.
PORTABLE = [(KERNELS, "portable", []), (DOT_KERNELS, "portable", [])]
BUILDS = {
    "ASP_X86": [
        (KERNELS, "avx2", AVX2),
        (KERNELS, "avx512", AVX512),
        (DOT_KERNELS, "avx2", AVX2),
        (DOT_KERNELS, "avx_vnni", [*AVX2, "-DASP_VNNI"]),
        (DOT_KERNELS, "avx512", AVX512),
        (DOT_KERNELS, "vnni", [*AVX512, "-DASP_VNNI"]),
    ],
    "ASP_ARM": [(DOT_KERNELS, "neon", ["-march=armv8.2-a+dotprod"])],
}
MACHINES = {"x86_64": "ASP_X86", "amd64": "ASP_X86", "aarch64": "ASP_ARM", "arm64": "ASP_ARM"}
ARCHITECTURE = MACHINES.get(sysconfig.get_platform().rpartition("-")[2], "ASP_PORTABLE")


class BuildKernels(build_ext):
    """Compiles the kernels once for each instruction set; asp picks one at run time."""

    def build_extension(self, extension: Extension) -> None:
        def compile(build: tuple[Path, str, list[str]]) -> str:
            source, name, flags = build
            return self.compiler.compile(
                [str(source)],
                output_dir=str(Path(self.build_temp, f"{source.stem}_{name}")),
                macros=[("ASP_KERNELS", f"{source.stem}_{name}")],
                extra_postargs=[*FLAGS, "-fno-exceptions", "-fno-rtti", *flags],
            )[0]

        Path(self.build_temp).mkdir(parents=True, exist_ok=True)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            builds = [*BUILDS.get(ARCHITECTURE, ()), *PORTABLE]
            extension.extra_objects = list(pool.map(compile, builds))
        super().build_extension(extension)


EXTENSION = Extension(
    "asp._C",
    sources=sorted(map(str, set(SOURCES.rglob("*.cpp")) - {KERNELS, DOT_KERNELS})),
    depends=sorted(map(str, [KERNELS, DOT_KERNELS, *SOURCES.rglob("*.h")])),
    define_macros=[(ARCHITECTURE, "1")],
    extra_compile_args=FLAGS,
    libraries=["dl"],
    language="c++",
    py_limited_api=True,
    optional=True,
)

if __name__ == "__main__":
    if sysconfig.get_config_var("Py_GIL_DISABLED"):  # Free-threaded Python has no stable ABI.
        setup()
    else:
        setup(
            ext_modules=[EXTENSION],
            cmdclass={"build_ext": BuildKernels},
            options={"bdist_wheel": {"py_limited_api": "cp310"}},
        )
