"""What goes wrong at a first start on a GPU is prevented, or named with its remedy."""

from types import SimpleNamespace

import msgspec
import pytest

from tests.support.gpu_node import gpu_vllm, nvidia_smi, program
from warmgate.engine.config.spec import ModelSpec
from warmgate.engine.control.model_files import ModelFiles
from warmgate.engine.decisions.models.facts import Inspection, facts_from_config
from warmgate.engine.decisions.vllm.remedies import NEIGHBOUR_LEFT, find_remedy
from warmgate.engine.node import machine
from warmgate.engine.node.find_vllm import find_vllm, package_folders
from warmgate.engine.node.last_lines import telling_lines
from warmgate.engine.node.launch import Launch, Site, environment
from warmgate.engine.node.node_actor import NodeActor, NodeQuestion, NodeReport
from warmgate.engine.node.toolchain import find_toolchain


@pytest.fixture
def tools(tmp_path, monkeypatch):
    """All that is on the node's PATH."""
    program(tmp_path / "tools/gcc", "")
    nvidia_smi(tmp_path / "tools")
    for name in ("CC", "LD_LIBRARY_PATH", "XDG_CACHE_HOME", "VLLM_CACHE_ROOT"):
        monkeypatch.delenv(name, raising=False)
    for name, folder in {"PATH": "tools", "HOME": "home", "CUDA_HOME": "cuda"}.items():
        monkeypatch.setenv(name, str(tmp_path / folder))
    return tmp_path / "tools"


def examined(vllm, **keys):
    spec = ModelSpec("a/b", name="m", executable=str(vllm), **keys)
    answer = NodeActor().poll(msgspec.json.encode(NodeQuestion((spec,), None)).decode())
    return msgspec.json.decode(answer, type=NodeReport).vllm["m"]


def engines_environment(vllm, node):
    found = find_vllm(str(vllm), node)
    site = Site(
        "h", None, 1, ("1",), found, node, has_kernels=find_toolchain(found, node).has_kernels
    )
    return environment(Launch(ModelSpec("a/b"), Inspection(), "", 1, 1, 0, "h", 1, 1), site)


@pytest.mark.parametrize(
    ("cuda", "driver", "capability", "env", "problem"),
    [
        ("13.0", "580.65.06", "9.0", {}, ""),
        ("13.0", "570.86.15", "9.0", {}, "needs NVIDIA's driver 580, and it has 570"),
        ("12.9", "570.86.15", "7.0", {}, ""),
        ("12.9", "470.82", None, {}, "needs NVIDIA's driver 525, and it has 470"),
        ("13.0", "580.65.06", "7.0", {}, "compute capability 7.5, and it has 7.0"),
        ("13.0", "535.10", "9.0", {"LD_LIBRARY_PATH": "/usr/local/cuda-13.0/compat"}, ""),
        ("13.0", "535.10", "9.0", {"VLLM_ENABLE_CUDA_COMPATIBILITY": "1"}, ""),
        ("13.0", "[N/A]", "[N/A]", {}, ""),
        ("14.0", "580.65.06", "9.0", {}, ""),
    ],
)
def test_only_a_driver_that_is_sure_to_fail_is_refused(
    tools, tmp_path, cuda, driver, capability, env, problem
):
    nvidia_smi(tools, driver, capability)
    found = examined(gpu_vllm(tmp_path / "env", cuda), env=env)
    assert problem in found.problem and bool(problem) == bool(found.problem)
    assert not found.warnings


def test_what_triton_needs_is_named_and_not_refused(tools, tmp_path):
    (tools / "gcc").unlink()
    found = examined(vllm := gpu_vllm(tmp_path / "env", headers=False))
    assert not found.problem and "gcc" in found.warnings[0] and "python3-dev" in found.warnings[1]
    assert len(examined(vllm, env={"CC": "cc"}).warnings) == 1


def test_a_cache_that_cannot_be_written_is_named(tools, tmp_path):
    (tmp_path / "home").touch()
    [warning] = examined(gpu_vllm(tmp_path / "env")).warnings
    assert str(tmp_path / "home/.cache/vllm") in warning


def test_without_nvcc_flashinfers_sampler_is_off_and_an_fp8_cache_is_doubted(tools, tmp_path):
    vllm, node = gpu_vllm(tmp_path / "env"), machine.node_environment()
    fp8, switch = {"kv_cache_dtype": "fp8"}, "VLLM_USE_FLASHINFER_SAMPLER"
    assert engines_environment(vllm, node)[switch] == "0"
    assert engines_environment(vllm, node | {switch: "1"})[switch] == "1"
    assert "download-kernels" in examined(vllm, engine_args=fp8).warnings[0]
    program(tmp_path / "cuda/bin/nvcc", "")
    assert switch not in engines_environment(vllm, node)
    assert not examined(vllm, engine_args=fp8).warnings


def test_blackwell_needs_kernels_for_any_model(tools, tmp_path):
    nvidia_smi(tools, "580.65.06", "10.0")
    [warning] = examined(gpu_vllm(tmp_path / "env")).warnings
    assert "Blackwell" in warning and "download-kernels" in warning


def test_sparse_attention_needs_nvcc_even_beside_prebuilt_kernels(tools, tmp_path):
    vllm = gpu_vllm(tmp_path / "env")
    (package_folders(vllm)[0] / "flashinfer_jit_cache").mkdir()

    def warnings(**config):
        report = SimpleNamespace(vllm={"m": examined(vllm)})
        files = ModelFiles(SimpleNamespace(alive=[SimpleNamespace(name="n", report=report)]))
        files.get = lambda spec: Inspection(facts_from_config(config, 0, 0))
        return files.warnings([ModelSpec("a/b", "m")])

    assert not warnings() and "no nvcc" in warnings(index_topk=2048)[0]
    program(tmp_path / "cuda/bin/nvcc", "")
    assert not warnings(index_topk=2048)


def test_cuda_counts_the_cards_as_nvidia_smi_does(tools, tmp_path):
    given = engines_environment(gpu_vllm(tmp_path / "env"), {})
    assert (given["CUDA_DEVICE_ORDER"], given["CUDA_VISIBLE_DEVICES"]) == ("PCI_BUS_ID", "1")


def test_the_driver_is_found_where_gke_mounts_it(tools, tmp_path, monkeypatch):
    (tools / "nvidia-smi").unlink()
    monkeypatch.setattr(machine, "GKE_DRIVER", mount := tmp_path / "nvidia")
    assert not machine.nvidia_cards() and "LD_LIBRARY_PATH" not in machine.node_environment()
    nvidia_smi(mount / "bin")
    assert len(machine.nvidia_cards()) == 1
    given = engines_environment(gpu_vllm(tmp_path / "env"), machine.node_environment())
    assert given["LD_LIBRARY_PATH"] == str(mount / "lib64")


@pytest.mark.parametrize(
    ("line", "remedy"),
    [
        ("ValueError: Free memory on device cuda:0 (3/80 GiB) on startup is less than…", "End it"),
        ("ValueError: To serve at least one request with the model's max seq len (9)", "`auto`"),
        ("ValueError: No available memory for the cache blocks.", "quantised"),
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2 GiB", "quantised"),
        ("AssertionError: Error in memory profiling. Initial free memory", NEIGHBOUR_LEFT),
        ("OSError: You are trying to access a gated repo.", "HF_TOKEN"),
        ("RuntimeError: The NVIDIA driver on your system is too old (found 12080)", "Upgrade"),
        ("RuntimeError: Failed to find C compiler. Please specify via CC", "gcc"),
        ("Please pass the argument `trust_remote_code=True` to allow custom code", "trust it"),
        ("RuntimeError: Sparse Attention Indexer CUDA op requires DeepGEMM support", "12.9"),
        ("ValueError: multimodal preprocessing requires the Rust frontend.", "limit_mm"),
        ("RuntimeError: NCCL error: unhandled system error", "doctor"),
    ],
)
def test_a_usual_failure_is_found_under_the_tracebacks(line, remedy):
    prefix = "(EngineCore pid=7) ERROR 01-02 03:04:05 [core.py:1] "
    frames = ["Traceback (most recent call last):", *['  File "gated repo.py", line 1'] * 50]
    lines = [*frames, line, *frames, "RuntimeError: NCCL error: remote process exited"]
    log = "\n".join(["WARNING: CUDA out of memory is near", *(prefix + one for one in lines)])
    cause, found = find_remedy(telling_lines(log))
    assert cause == line and remedy in found


def test_any_other_failure_has_no_remedy():
    assert not find_remedy(["INFO trust_remote_code=True", "KeyError: 'x'"])
