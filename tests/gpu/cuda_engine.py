"""Stands in for `vllm`: takes its share of each card that CUDA shows it, then simulates a model.

It writes those cards' UUIDs to a file in CARDS_SEEN, named by its process id.
"""

import ctypes
import os
import runpy
import sys
import uuid
from pathlib import Path

_NO_DEVICE = 100
cuda = ctypes.CDLL("libcuda.so.1")


def call(name, *arguments):
    if code := getattr(cuda, name)(*arguments):
        sys.exit(f"{name} failed with CUDA error {code}")


def take(device, share):
    context, address, identity = ctypes.c_void_p(), ctypes.c_uint64(), ctypes.c_buffer(16)
    total = ctypes.c_size_t()
    call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
    call("cuCtxSetCurrent", context)
    call("cuDeviceTotalMem_v2", ctypes.byref(total), device)
    call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(int(total.value * share)))
    call("cuDeviceGetUuid", identity, device)
    return f"GPU-{uuid.UUID(bytes=identity.raw)}"


if __name__ == "__main__":
    flags = dict(zip(sys.argv, sys.argv[1:], strict=False))
    count = ctypes.c_int()
    if cuda.cuInit(0) != _NO_DEVICE:
        call("cuDeviceGetCount", ctypes.byref(count))
    seen = [take(n, float(flags.get("--gpu-memory-utilization", 0.9))) for n in range(count.value)]
    Path(os.environ["CARDS_SEEN"], str(os.getpid())).write_text(" ".join(seen))
    runpy.run_module("warmgate.engine.sim", run_name="__main__")
