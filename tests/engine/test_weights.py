"""Weights are counted as vLLM would load them, and only what is sure to fail is refused."""

import json
import os

import pytest
from msgspec.structs import replace

from warmgate.engine.config.spec import ModelSpec
from warmgate.engine.decisions.models.facts import GIB, Inspection, ModelFacts, facts_from_config
from warmgate.engine.decisions.placing.cluster import Node, NodeState
from warmgate.engine.decisions.plan import make_plan
from warmgate.engine.node import hub
from warmgate.engine.node.preview import planned_commands
from warmgate.engine.node.sources import inspect_models, source_of

CONFIG = {"num_hidden_layers": 32, "num_attention_heads": 32, "torch_dtype": "bfloat16"}
THIRTY_GIB = facts_from_config(CONFIG, 0, 30 * GIB)
COMMIT = "a" * 40


def put(folder, files):
    """A number stands for a file of so many GiB, which takes no room."""
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(content if isinstance(content, str) else json.dumps(content))
        if isinstance(content, int):
            os.truncate(folder / name, content * GIB)
    return str(folder)


def plan(facts, gpus=1, gib=24, **keys):
    nodes = [NodeState.empty(Node("a", 8, gpus, gib))]
    spec = ModelSpec("a/b", "m", **keys)
    return make_plan([spec], {"m": Inspection(facts)}, nodes, planned_commands, is_live=False)


def index(*names):
    return {"weight_map": {name: name for name in names}}


@pytest.mark.parametrize(
    ("files", "options", "gib"),
    [
        ({"a.safetensors": 1, "b.safetensors": 2, "all.safetensors": 3}, {}, 6),
        (
            {
                "a.safetensors": 1,
                "tensors/b.safetensors": 2,
                "model.safetensors": 3,
                "model.safetensors.index.json": index("a.safetensors", "tensors/b.safetensors"),
            },
            {},
            3,
        ),
        ({"model-00001-of-00001.safetensors": 2, "model.safetensors": 2}, {}, 2),
        ({"model.safetensors": 2, "pytorch_model.bin": 4}, {}, 2),
        ({"model.safetensors": 2, "consolidated.safetensors": 3}, {}, 3),
        ({"model.safetensors": 2, "consolidated.safetensors": 3}, {"load_format": "hf"}, 2),
    ],
)
def test_weights_that_are_stored_twice_count_once(files, options, gib, tmp_path):
    folder = put(tmp_path, {"config.json": CONFIG} | files)
    found = hub.inspect(source_of(ModelSpec(folder, engine_args=options)))
    assert found.facts.file_bytes == gib * GIB


def test_a_quantised_checkpoint_counts_as_large_as_its_files(tmp_path):
    files = {"config.json": CONFIG, "hf_quant_config.json": {}, "model.safetensors": 20}
    facts = hub.inspect(source_of(ModelSpec(put(tmp_path, files)))).facts
    on_the_hub = facts_from_config(CONFIG, parameters=20 * GIB, file_bytes=20 * GIB)
    for one in (facts, on_the_hub):
        assert one.quantized and plan(one).fits and not plan(one, gib=16).fits


@pytest.mark.parametrize(
    ("facts", "options", "is_doubted"),
    [
        (THIRTY_GIB, {"quantization": "fp8"}, False),
        (THIRTY_GIB, {"quantization_config": {"linear": "fp8"}}, False),
        (THIRTY_GIB, {"cpu_offload_gb": 10}, False),
        (THIRTY_GIB, {"cpu_offload_gb": 1}, True),
        (THIRTY_GIB, {"offload_group_size": 2}, False),
        (THIRTY_GIB, {"language_model_only": True}, True),
        (facts_from_config(CONFIG | {"engram_layer_ids": [1]}, 0, 30 * GIB), {}, True),
        (
            facts_from_config({"text_config": CONFIG | {"ple_layer_ids": [1]}}, 0, 30 * GIB),
            {},
            True,
        ),
    ],
)
def test_a_guess_is_at_most_a_warning(facts, options, is_doubted):
    found = plan(facts, engine_args=options)
    assert found.fits and any("may not fit" in note for note in found.notes) == is_doubted


def test_what_is_sure_not_to_fit_is_refused():
    assert not plan(THIRTY_GIB).fits
    assert not plan(THIRTY_GIB, engine_args={"cpu_offload_gb": 0, "offload_group_size": 0}).fits
    assert plan(THIRTY_GIB, gib=33).fits and not plan(THIRTY_GIB, gib=32).fits  # at vLLM's 0.92
    assert plan(THIRTY_GIB, gib=32, engine_args={"kv_cache_memory_bytes": "1G"}).fits


def test_context_parallel_takes_gpus_only_for_prefill():
    def gpus(facts, gib=24, **options):
        found = plan(facts, 8, gib, tensor_parallel=2, engine_args=options)
        return found.problems[0] if found.problems else found.replicas[0].parts[0].gpus

    assert (gpus(THIRTY_GIB, dcp=2), gpus(THIRTY_GIB, pcp=2)) == (2, 4)
    assert "a divisor of 2" in gpus(THIRTY_GIB, dcp=4)
    assert "15.0 GiB per rank" in gpus(THIRTY_GIB, gib=12, pcp=2)
    assert gpus(replace(THIRTY_GIB, has_experts=True), gib=12, pcp=2) == 4


def test_a_draft_model_counts_too(tmp_path):
    main = put(tmp_path / "main", {"config.json": CONFIG, "model.safetensors": 20})
    draft = put(tmp_path / "draft", {"config.json": CONFIG, "model.safetensors": 4})
    ways = {"draft": {"model": draft}, "own": {"model": main}, "ngram": {"model": "ngram"}}
    specs = [ModelSpec(main, n, engine_args={"speculative_config": c}) for n, c in ways.items()]
    found = inspect_models(specs, os.environ | {"HF_HUB_OFFLINE": "1"})
    assert [plan(found[name].facts).fits for name in ways] == [False, True, True]


def test_a_cached_model_needs_no_hub_whatever_its_format(tmp_path):
    def cache(folder, name, files):
        snapshot = {f"snapshots/{COMMIT}/{file}": content for file, content in files.items()}
        put(tmp_path / folder / f"models--a--{name}", {"refs/main": COMMIT} | snapshot)

    params = {"n_layers": 2, "n_heads": 6, "moe": {"num_experts": 8}}
    cache("hub", "mistral", {"params.json": params, "consolidated.safetensors": 1})
    cache("hub", "split", {"config.json": CONFIG})
    cache("own", "split", {"model.safetensors": 2})
    cache("own", "apart", {"config.json": CONFIG, "model.safetensors": 3})
    cache("hub", "torch", {"config.json": CONFIG, "model.pt": 1})
    cache("hub", "unloaded", {"config.json": CONFIG})
    names = "mistral", "split", "apart", "torch", "unloaded"
    options = {"download_dir": str(tmp_path / "own")}
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path / "hub")}
    found = inspect_models([ModelSpec(f"a/{n}", n, engine_args=options) for n in names], env)
    assert "not in this machine's cache" in found.pop("unloaded").problem
    assert all(one.offline and not one.problem for one in found.values())
    assert [one.facts.file_bytes // GIB for one in found.values()] == [1, 2, 3, 0]
    assert (found["mistral"].facts.heads, found["mistral"].facts.has_experts) == (6, True)


@pytest.mark.parametrize(
    ("config", "has_experts"),
    [
        ({"n_routed_experts": 256}, True),
        ({"moe_num_experts": [64, 64]}, True),
        ({"thinker_config": {"text_config": {"num_experts": 128}}}, True),
        ({"block_configs": [{"ffn": {}}, {"num_local_experts": 8}]}, True),
        ({"text_config": {"num_experts": None}}, False),
    ],
)
def test_experts_are_found_wherever_a_family_counts_them(config, has_experts):
    assert facts_from_config(config, 0, 0) == ModelFacts(has_experts=has_experts)
