from msgspec.structs import replace

from warmgate.engine.config.engine_args import parse_flags
from warmgate.engine.config.spec import ModelSpec
from warmgate.engine.decisions.models.facts import Inspection, ModelFacts
from warmgate.engine.node.find_vllm import Vllm, find_vllm
from warmgate.engine.node.last_lines import last_lines
from warmgate.engine.node.launch import Launch, Site, command, environment
from warmgate.engine.node.machine import nvidia_cards, smallest_card_gib

SITE = Site("10.0.0.2", "eth1", 21000, (), Vllm("/env/bin/vllm", "0.35.0"), {})
SMALL = ModelFacts(parameters=135_000_000, layers=30, heads=9, kv_heads=3, head_size=64)


def launch(gpu=0.0, facts=SMALL, **spec):
    spec = ModelSpec("a/b", name="m", **spec)
    return Launch(spec, Inspection(facts), "secret", gpu, 1, 0, "10.0.0.1", 21001, 3)


def options(one, site=SITE):
    return parse_flags(command(one, site)[3:])


def test_a_cpu_gets_settings_that_work_and_a_gpu_gets_vllms_own():
    on_cpu = options(launch())
    assert (on_cpu["dtype"], on_cpu["enforce_eager"]) == ("float32", "true")
    assert int(on_cpu["kv_cache_memory_bytes"]) == 2 * 30 * 3 * 64 * 4 * 16_384
    assert environment(launch(), SITE)["OMP_NUM_THREADS"] == "3"
    assert "dtype" not in options(launch(facts=replace(SMALL, parameters=8 * 10**9)))
    assert not options(launch(gpu=1)).keys() & {"dtype", "enforce_eager", "gpu_memory_utilization"}


def test_a_cpu_compiles_nothing_unless_it_is_asked_to():
    def compiles(**keys):
        return "TORCHDYNAMO_DISABLE" not in environment(launch(**keys), SITE)

    assert not compiles() and not compiles(tensor_parallel=2)
    assert compiles(gpu=1) and compiles(engine_args={"enforce_eager": False})
    assert compiles(engine_args={"compilation_config": {"mode": 3}})


def test_the_users_own_settings_win():
    args = {"dtype": "bfloat16", "enforce_eager": False, "gpu_memory_utilization": 0.2}
    words = command(launch(engine_args=args), SITE)
    assert words.count("--dtype") == 1 and "bfloat16" in words
    assert "--enforce-eager" not in words and "--kv-cache-memory-bytes" not in words
    site = replace(
        SITE, environment={"OMP_NUM_THREADS": "7", "NCCL_SOCKET_IFNAME": "ib", "A": "node"}
    )
    found = environment(launch(env={"A": "model"}), site)
    assert (found["OMP_NUM_THREADS"], found["NCCL_SOCKET_IFNAME"], found["A"]) == (
        "7",
        "ib",
        "model",
    )


def test_an_engine_gets_no_rubbish_and_no_secret_but_its_own():
    inherited = {
        "VLLM_PORT": "tcp://x",
        "VLLM_HOST_IP": "x",
        "WARMGATE_API_KEYS": "k",
        "HF_TOKEN": "h",
    }
    found = environment(launch(), replace(SITE, environment=inherited))
    assert (found["VLLM_HOST_IP"], found["HF_TOKEN"]) == ("10.0.0.2", "h")
    assert not found.keys() & {"VLLM_PORT", "WARMGATE_API_KEYS"}
    assert "secret" not in " ".join(command(launch(), SITE))


def test_which_vllm_is_found(tmp_path):
    def install(folder, version):
        (folder / "bin").mkdir(parents=True)
        (folder / "bin/vllm").touch(0o755)
        info = folder / f"lib/python3.11/site-packages/vllm-{version}.dist-info"
        info.mkdir(parents=True)
        (info / "METADATA").write_text(f"Name: vllm\nVersion: {version}\n")

    env = {"XDG_DATA_HOME": str(tmp_path), "PATH": str(tmp_path / "own/bin")}
    assert "warmgate install-vllm" in find_vllm(None, env).problem
    install(tmp_path / "own", "1+cpu")
    install(tmp_path / "warmgate/vllm", "2+cpu")
    assert find_vllm(None, env).version == "1+cpu"  # half an installation does not count
    (tmp_path / "warmgate/vllm/installed").touch()
    assert find_vllm(None, env).version == "2+cpu"
    assert find_vllm(str(tmp_path / "own/bin/vllm"), env).version == "1+cpu"
    assert "/none" in find_vllm("/none", env).problem


def test_only_cards_that_ray_may_use_bound_the_memory(tmp_path, monkeypatch):
    rows = "0, GPU-aa, 4096\\n1, GPU-bb, 81920\\n2, GPU-cc, [N/A]\\n"
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nprintf '{rows}'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    cards = nvidia_cards()
    sizes = [smallest_card_gib(cards, visible) for visible in (None, "1,2", "GPU-b", "2", "")]
    assert (len(cards), sizes) == (3, [4, 80, 80, None, None])


def test_the_cause_is_found_under_stack_frames_and_farewells():
    prefix = "(EngineCore pid=1) ERROR 01-02 03:04:05 [core.py:1] "
    lines = ["Traceback (most recent call last):", '  File "a.py"', "ValueError: the cause"]
    log = [prefix + line for line in lines] + [f"INFO [shutdown] {n}" for n in range(30)]
    log += [f"WARNING {n}" for n in range(30)]
    found = last_lines("\n".join(log))
    assert found.startswith("  ValueError: the cause\n") and found.endswith("WARNING 29")
    assert "a.py" not in found and "shutdown" not in found


def test_cpu_ranks_that_share_one_of_several_nodes_are_counted_as_devices():
    spanning = replace(launch(tensor_parallel=2, pipeline_parallel=2), nodes=2)
    assert options(spanning)["device_ids"] == "0,1"
    assert "device_ids" not in options(replace(spanning, gpu=1))


def test_with_tenants_an_engine_schedules_by_priority_unless_it_is_told_otherwise():
    def policy(by_priority, **keys):
        return options(replace(launch(**keys), by_priority=by_priority)).get("scheduling_policy")

    assert (policy(False), policy(True)) == (None, "priority")
    assert policy(True, engine_args={"scheduling_policy": "fcfs"}) == "fcfs"


def test_the_rust_server_is_never_inherited():
    site = replace(SITE, environment={"VLLM_USE_RUST_FRONTEND": "1"})
    assert environment(launch(), site)["VLLM_USE_RUST_FRONTEND"] == "0"


def test_only_an_engine_of_several_ranks_tries_an_adapter_first():
    adapters = {"adapters": {"a": "/a"}, "_takes_adapters": True}
    assert "worker_extension_cls" not in options(launch(**adapters))
    assert (
        "AdapterTrial" in options(launch(pipeline_parallel=2, **adapters))["worker_extension_cls"]
    )
