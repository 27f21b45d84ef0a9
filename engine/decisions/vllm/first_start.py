"""What a node lacks to start vLLM on its GPUs, as far as that can be known beforehand."""

from collections.abc import Mapping

from msgspec import Struct

# By CUDA's major version: the oldest driver, and the oldest compute capability.
_NEEDS = {12: (525, 5.0), 13: (580, 7.5)}
_BLACKWELL = 10.0  # From this compute capability on, vLLM prefers FlashInfer's kernels.
SPARSE_NEEDS_NVCC = (
    "has sparse attention, whose kernels vLLM builds as it starts, and there is no nvcc. "
    "Install a CUDA toolkit of 12.9 or later, and set CUDA_HOME."
)


class Driver(Struct, frozen=True):
    """0 stands for what is not known."""

    version: int = 0
    capability: float = 0.0  # of its newest card


class Toolchain(Struct, frozen=True):
    """What one installation of vLLM finds on its node."""

    cuda: int = 0  # the major version that its PyTorch is built for
    has_newer_libcuda: bool = False  # NVIDIA's package for older drivers may be in use
    has_compiler: bool = True
    has_headers: bool = True
    has_kernels: bool = True  # FlashInfer's, or `nvcc` to build them
    has_nvcc: bool = True
    unwritable_cache: str = ""


def refusal(driver: Driver, tools: Toolchain) -> str:
    """Only what is sure to fail."""
    version, capability = _NEEDS.get(tools.cuda, (0, 0.0))
    built = f"its vLLM is built for CUDA {tools.cuda}, which needs"
    other = "name as `executable` a vLLM that is built for an older CUDA"
    if 0 < driver.capability < capability:
        cards = f"cards of compute capability {capability}, and it has {driver.capability}"
        return f"{built} {cards}. Use newer cards, or {other}."
    if 0 < driver.version < version and not tools.has_newer_libcuda:
        return (
            f"{built} NVIDIA's driver {version}, and it has {driver.version}. "
            f"Upgrade the driver, or {other}."
        )
    return ""


def warnings(driver: Driver, tools: Toolchain, options: Mapping[str, str]) -> tuple[str, ...]:
    found = []
    if not tools.has_compiler:
        found.append("Triton needs a C compiler, and there is none. Install gcc, or set CC.")
    if not tools.has_headers:
        found.append("Triton needs Python.h, which vLLM's Python lacks. Install python3-dev.")
    is_fp8 = options.get("kv_cache_dtype", "").startswith("fp8")
    if not tools.has_kernels and (is_fp8 or driver.capability >= _BLACKWELL):
        what = "An fp8 KV cache" if is_fp8 else "On Blackwell cards, vLLM"
        found.append(
            f"{what} may need FlashInfer's kernels, and there is no nvcc to build them. "
            "Run `vllm download-kernels`, or set CUDA_HOME to a CUDA toolkit."
        )
    if tools.unwritable_cache:
        found.append(
            f"vLLM cannot keep compiled code in {tools.unwritable_cache}. "
            "Mount a volume there, or set HOME to a folder that can be written."
        )
    return tuple(found)
