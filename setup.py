"""Builds asp._C, the CPU kernels. Where that fails, asp still installs and runs dense."""

import sysconfig
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("csrc")
KERNELS = SOURCES / "core" / "kernels.cpp"
FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=fast", "-fvisibility=hidden", f"-I{SOURCES}"]
FLAGS += ["-fno-strict-aliasing", "-fno-wrapv"]
FLAGS += ["-Wno-uninitialized"]  # GCC 12 warns about its own intrinsics
IS_X86 = sysconfig.get_platform().endswith(("x86_64", "amd64"))
AVX2 = ["-mavx2", "-mfma", "-mbmi2", "-mf16c"]
INSTRUCTION_SETS = {"portable": []}
if IS_X86:
    INSTRUCTION_SETS["avx2"] = AVX2
    INSTRUCTION_SETS["avx512"] = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]


class BuildKernels(build_ext):
    """Compiles the kernels once for each instruction set; asp picks one at run time."""

    def build_extension(self, extension: Extension) -> None:
        extension.extra_objects = [
            self.compiler.compile(
                [str(KERNELS)],
                output_dir=str(Path(self.build_temp, name)),
                macros=[("ASP_KERNELS", f"kernels_{name}")],
                extra_postargs=[*FLAGS, "-fno-exceptions", "-fno-rtti", *flags],
            )[0]
            for name, flags in INSTRUCTION_SETS.items()
        ]
        super().build_extension(extension)


if __name__ == "__main__":
    setup(
        ext_modules=[
            Extension(
                "asp._C",
                sources=sorted(str(path) for path in SOURCES.rglob("*.cpp") if path != KERNELS),
                depends=sorted(map(str, [KERNELS, *SOURCES.rglob("*.h")])),
                define_macros=[("ASP_X86", "1")] if IS_X86 else [],
                extra_compile_args=FLAGS,
                libraries=["dl"],
                language="c++",
                py_limited_api=True,
                optional=True,
            )
        ],
        cmdclass={"build_ext": BuildKernels},
        options={"bdist_wheel": {"py_limited_api": "cp310"}},
    )
