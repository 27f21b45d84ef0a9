"""Looks for what a GPU build of vLLM needs at run time, where vLLM and its libraries look."""

import functools
import os
import re
import shutil
import subprocess
from collections.abc import Mapping
from pathlib import Path

from ..decisions.vllm.first_start import Toolchain
from .find_vllm import Vllm, package_folders

_USUAL_CUDA_HOME = "/usr/local/cuda"
_HEADERS = "import sysconfig; print(sysconfig.get_path('include', 'posix_prefix'))"


def find_toolchain(vllm: Vllm, environment: Mapping[str, str]) -> Toolchain:
    """Of a wrapper script, or of a build for another device, nothing is known."""
    if not vllm.is_gpu_build:
        return Toolchain()
    path = Path(vllm.path)
    packages = package_folders(path)
    search_path = os.pathsep.join([str(path.parent), environment.get("PATH", "")])

    def has(*programs: str) -> bool:
        return any(shutil.which(program, path=search_path) for program in programs)

    cuda_home = environment.get("CUDA_HOME") or environment.get("CUDA_PATH") or _USUAL_CUDA_HOME
    is_prebuilt = any(any(folder.glob("flashinfer_jit_cache*")) for folder in packages)
    has_nvcc = has("nvcc", f"{cuda_home}/bin/nvcc")
    headers = _headers_folder(path.resolve().with_name("python"))
    return Toolchain(
        cuda=max(map(_cuda_of_torch, packages), default=0),
        has_newer_libcuda=_may_use_compat(environment, cuda_home),
        has_compiler="CC" in environment or has("gcc", "clang"),
        has_headers=headers is None or (headers / "Python.h").exists(),
        has_kernels=is_prebuilt or has_nvcc,
        has_nvcc=has_nvcc,
        unwritable_cache=_unwritable_cache(environment),
    )


def _cuda_of_torch(packages: Path) -> int:
    version = packages / "torch/version.py"
    found = version.exists() and re.search(r"^cuda\b.*?['\"](\d+)\.", version.read_text(), re.M)
    return int(found[1]) if found else 0


def _may_use_compat(environment: Mapping[str, str], cuda_home: str) -> bool:
    is_asked = environment.get("VLLM_ENABLE_CUDA_COMPATIBILITY", "0").lower() in ("1", "true")
    is_on_path = "compat" in environment.get("LD_LIBRARY_PATH", "")
    return is_asked or is_on_path or os.path.isdir(f"{cuda_home}/compat")


@functools.cache
def _headers_folder(python: Path) -> Path | None:
    try:
        return Path(
            subprocess.check_output([python, "-c", _HEADERS], text=True, timeout=10).strip()
        )
    except (OSError, subprocess.SubprocessError):
        return None


def _unwritable_cache(environment: Mapping[str, str]) -> str:
    caches = environment.get("XDG_CACHE_HOME") or Path(environment.get("HOME", "/"), ".cache")
    cache = Path(environment.get("VLLM_CACHE_ROOT") or Path(caches, "vllm")).absolute()
    existing = next(folder for folder in (cache, *cache.parents) if os.path.exists(folder))
    return "" if existing.is_dir() and os.access(existing, os.W_OK) else str(cache)
