"""The usual reasons for which vLLM fails to start, by what its log says, and the way out."""

import re
from collections.abc import Iterable

NEIGHBOUR_LEFT = "Another process on the card freed memory meanwhile. The next start should work."

_ROOM = "Give the model more GPUs or a larger share, or use quantised weights."
# The first that matches wins, since one failure leads to others: NCCL's follow any rank's death.
_REMEDIES = {
    r"Error in memory profiling": NEIGHBOUR_LEFT,
    r"Free memory on device .* on startup is less than": (
        "Another process holds memory on that card. End it, or lower the model's `gpu` share or "
        "its `gpu_memory_utilization`."
    ),
    r"To serve at least one request with the model's max seq len": (
        "Set `max_model_len` in `engine_args` to what fits, or to `auto`."
    ),
    r"is greater than the derived max_model_len": "Lower `max_model_len` in `engine_args`.",
    r"No available memory for the cache blocks": f"The weights leave no room for a cache. {_ROOM}",
    r"CUDA out of memory|CUDA error: out of memory": f"{_ROOM} Or lower `max_num_seqs`.",
    r"gated repo": "Accept the model's terms on the hub, and set HF_TOKEN on the nodes.",
    r"trust_remote_code=True": (
        "The model brings its own code. If you trust it, set `trust_remote_code: true` in "
        "`engine_args`."
    ),
    r"driver on your system is too old|driver version is insufficient|unsupported toolchain": (
        "Upgrade NVIDIA's driver, or name as `executable` a vLLM that is built for an older CUDA."
    ),
    r"Found no NVIDIA driver|Failed to infer device type|libcuda\.so.* cannot": (
        "vLLM finds no GPU. Make `nvidia-smi` work where Ray runs, and put the folder of "
        "libcuda.so.1 in LD_LIBRARY_PATH."
    ),
    r"Failed to find C compiler|Python\.h: No such file": "Install gcc and python3-dev there.",
    r"Could not find nvcc": "Run `vllm download-kernels`, or set CUDA_HOME to a CUDA toolkit.",
    r"requires DeepGEMM|host-compatible bin/nvcc": (
        "These kernels are built as vLLM starts. Install a CUDA toolkit of 12.9 or later, and set "
        "CUDA_HOME."
    ),
    r"requires the Rust frontend": (
        "vLLM's Rust server cannot run the guard that closes an engine's port. Serve the model's "
        "text with `limit_mm_per_prompt: {image: 0, video: 0}` in `engine_args`."
    ),
    r"Bfloat16 is only supported on GPUs": "Set `dtype: half` in `engine_args`.",
    r"architectures .* are not supported": "This vLLM does not know the model. Use a newer one.",
    r"Read-only file system": "Mount a volume there, or set HOME to a folder that can be written.",
    r"NCCL error|ncclSystemError|ncclUnhandledCudaError": (
        "The ranks cannot talk. Run `warmgate doctor`, which checks /dev/shm and the ports, and "
        "set NCCL_DEBUG=INFO in `env` to see more."
    ),
}
# Warnings speak of the same things, and a start goes on after them.
_NO_FAILURE = re.compile(r"\s*(WARNING|INFO|DEBUG)\b|.*Warning: ")


def find_remedy(lines: Iterable[str]) -> tuple[str, str] | None:
    """The line that names the cause, and what to do."""
    failures = [line for line in lines if not _NO_FAILURE.match(line)]
    for pattern, remedy in _REMEDIES.items():
        if line := next((line for line in failures if re.search(pattern, line)), None):
            return line.strip(), remedy
    return None
