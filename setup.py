"""Builds the two native libraries. Everything else about the package is in setup.cfg.

They are plain shared libraries, loaded with ctypes, so one build serves every Python and torch.
With PDTRANSFER_PROXY_ONLY=1 the package has neither, and needs neither torch nor NIXL.
"""

from __future__ import annotations

import configparser
import os
import re
import shlex
import shutil
import subprocess
from glob import glob
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

# Code for X.0 also runs on X.y. Anything else compiles the PTX when it is first loaded.
ARCHITECTURES = (75, 80, 90, 100, 120)
SHARED_SOURCES = ["csrc/plan.cpp", "csrc/status.cpp"]
HOST = "pdtransfer.memory.libpdt_host"
CUDA = "pdtransfer.memory.libpdt_cuda"


def is_set(variable: str) -> bool:
    return os.environ.get(variable, "0") not in ("", "0")


def find_nvcc() -> str | None:
    if is_set("PDTRANSFER_SKIP_CUDA"):
        return None
    homes = [os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH")]
    places = [*(f"{home}/bin/nvcc" for home in homes if home), "nvcc", "/usr/local/cuda/bin/nvcc"]
    return next(filter(None, map(shutil.which, places)), None)


def host_command() -> list[str]:
    compiler = shlex.split(os.environ.get("CXX") or "c++")
    flags = "-std=c++17 -O3 -Wall -Wextra -shared -fPIC -fvisibility=hidden -pthread"
    return [*compiler, *flags.split(), *shlex.split(os.environ.get("CXXFLAGS", ""))]


def cuda_command(nvcc: str) -> list[str]:
    known = subprocess.check_output([nvcc, "--list-gpu-arch"], text=True).split()
    chosen = [arch for arch in ARCHITECTURES if f"compute_{arch}" in known]
    # The oldest PTX, because it is the one that every listed and later GPU can compile.
    targets = [f"-gencode=arch=compute_{chosen[0]},code=compute_{chosen[0]}"]
    targets += [f"-gencode=arch=compute_{arch},code=sm_{arch}" for arch in chosen]
    flags = "-std=c++17 -O3 -shared --cudart=static --threads=0 -ldl"
    # Our copy of the CUDA runtime must not be mixed up with torch's.
    hidden = ["-Xcompiler=-fPIC,-fvisibility=hidden", "-Xlinker=--exclude-libs=ALL"]
    return [nvcc, *flags.split(), *hidden, *targets]


class BuildLibraries(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def build_extension(self, ext: Extension) -> None:
        target = Path(self.get_ext_fullpath(ext.name))
        newest = max(os.path.getmtime(path) for path in [*ext.sources, *ext.depends, __file__])
        if not self.force and target.exists() and target.stat().st_mtime > newest:
            return
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            command = cuda_command(NVCC) if NVCC and ext.name == CUDA else host_command()
            subprocess.run([*command, *ext.sources, "-o", str(target)], check=True)
        except (OSError, subprocess.CalledProcessError) as error:
            fix = (
                "Set PDTRANSFER_SKIP_CUDA=1 to install without the CUDA kernels."
                if ext.name == CUDA
                else "Install a C++17 compiler, or name one in CXX."
            )
            raise CompileError(f"Could not build {target.name}: {error}\n{fix}") from error


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


def library(name: str, pattern: str) -> Extension:
    headers = sorted(glob("csrc/*.h") + glob("csrc/*.inl"))
    return Extension(name, SHARED_SOURCES + sorted(glob(pattern)), depends=headers)


def proxy_requirements() -> list[str]:
    config = configparser.ConfigParser()
    config.read("setup.cfg")
    lines = config["options"]["install_requires"].strip().splitlines()
    return [line for line in lines if not re.match(r"(torch|nixl)\b", line)]


NVCC = find_nvcc()
libraries = [library(HOST, "csrc/host_*.cpp")]
if NVCC:
    libraries.append(library(CUDA, "csrc/cuda_*.c*"))

if is_set("PDTRANSFER_PROXY_ONLY"):
    setup(install_requires=proxy_requirements())
else:
    setup(
        ext_modules=libraries,
        cmdclass={"build_ext": BuildLibraries, "bdist_wheel": WheelForAnyPython},
    )
