"""What vLLM lacks to keep a host cache on a CPU. A worker imports it, as its extension class."""

import ctypes

import numpy as np
from vllm.platforms import PlatformEnum
from vllm.v1.kv_offload.cpu.engines import base as engines
from vllm.v1.kv_offload.cpu.platforms import base as platforms
from vllm.v1.kv_offload.cpu.platforms.factory import DeviceRuntimeFactory


def nothing(*_):
    """A copy has ended when `submit` returns, so there is never anything to wait for."""


class Copies(engines.CopyStream):
    synchronize = abort = wait_for = wait_for_compute = make_compute_wait = nothing
    elapsed_seconds = nothing

    def submit(self, batch, count):
        for at in range(count):
            ctypes.memmove(int(batch.dst_ptrs[at]), int(batch.src_ptrs[at]), int(batch.sizes[at]))

    def done(self):
        return True


class Copier(engines.CopyEngine):
    def new_batch(self, count):
        return engines.CopyBatch(*np.zeros((3, count), np.uint64))

    def new_stream(self):
        return Copies()


class Cpu(platforms.DeviceRuntime):
    capabilities = platforms.RuntimeCapabilities(cpu_offload=True, shared_region=True)

    def create_copy_engine(self, **settings):
        copier = Copier()
        copier.device_to_cpu = settings["device_to_cpu"]
        return copier


class Extension:
    pass


DeviceRuntimeFactory.register(PlatformEnum.CPU, __name__, Cpu.__name__)
