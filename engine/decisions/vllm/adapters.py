"""How an engine is started so that adapters can come and go while it runs."""

import json

from ...config.engine_args import parse_number
from ...config.spec import ModelSpec
from ..models.facts import ModelFacts

_MIDDLEWARE = "warmgate_adapters.middleware.AdapterLoading"
_TRIAL = "warmgate_adapters.worker.AdapterTrial"
_VLLMS_MAX_RANK = 16


def _tries_first(spec: ModelSpec) -> bool:
    return spec.ranks > spec.data_parallel and "worker_extension_cls" not in spec.options


def adapter_options(spec: ModelSpec) -> dict[str, object]:
    """Only those that the user has not set. The simulated engine needs none."""
    if not spec.adapter_slots or not spec.loads_weights:
        return {}
    options: dict[str, object] = {"enable_lora": True, "max_loras": spec.adapter_slots}
    if _tries_first(spec):
        options["worker_extension_cls"] = _TRIAL
    return {k: v for k, v in options.items() if k not in spec.options} | {"middleware": _MIDDLEWARE}


def adapter_environment(spec: ModelSpec, facts: ModelFacts, copies: str) -> dict[str, str]:
    """`copies`: a folder that all of the engine's ranks can read, if there is one."""
    if not spec.adapter_slots:
        return {}
    options = spec.options
    known = ModelFacts() if "hf_overrides" in options else facts
    base = {
        "source": spec.source,
        "max_rank": parse_number(options.get("max_lora_rank")) or _VLLMS_MAX_RANK,
        "width": known.width,
        "layers": known.layers,
        "needs_files": spec.loads_weights,
    }
    capacity = parse_number(options.get("max_cpu_loras")) or spec.adapter_slots
    loader = {"base": base, "capacity": capacity, "copies": copies}
    settings = json.dumps(loader | {"tries_first": _tries_first(spec)})
    return {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "WARMGATE_ADAPTERS": settings}
