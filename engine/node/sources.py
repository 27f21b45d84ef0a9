"""Asks `hub.py` about models' sources. The hub's library reads its settings once, at import."""

import contextlib
import subprocess
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from ..config.engine_args import to_args
from ..config.retired import modernise
from ..config.spec import ModelSpec
from ..config.variables import conceal
from ..decisions.models.facts import Inspection
from ..decisions.models.weights import weights_of
from .kept_process import KeptProcess

STAY_HOME = {"HF_HUB_DISABLE_TELEMETRY": "1", "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1"}


class Source(Struct, frozen=True):
    name: str
    revision: str | None
    folder: str | None
    load_format: str = "auto"
    has_config: bool = True  # one that we can read, among its own files

    @property
    def wants_weights(self) -> bool:
        """Other formats are made up, or are read from files that we do not know."""
        return self.load_format in ("auto", "hf", "mistral", "safetensors", "fastsafetensors")


def source_of(spec: ModelSpec) -> Source:
    options = spec.options
    is_usual = options.get("config_format", "auto") in ("auto", "hf", "mistral")
    return Source(
        spec.source,
        options.get("revision"),
        options.get("download_dir"),
        options.get("load_format", "auto"),
        has_config=is_usual and "hf_config_path" not in options,
    )


def _draft_of(spec: ModelSpec) -> Source | None:
    """Most ways of speculative decoding need no second model."""
    args = to_args(modernise(spec.flags)[0])
    config = found if isinstance(found := args.get("speculative_config"), dict) else {}
    name, revision = config.get("model") or args.get("spec_model"), config.get("revision")
    if not isinstance(name, str) or "/" not in name or name == spec.source:
        return None
    return Source(name, str(revision) if revision else None, spec.options.get("download_dir"))


def has_weights(spec: ModelSpec, environment: Mapping[str, str]) -> bool:
    """Whether the hub's cache holds some. A glance, since asking the library takes a process."""
    cache = environment.get("XDG_CACHE_HOME") or Path(environment.get("HOME", "/"), ".cache")
    home = environment.get("HF_HOME") or Path(cache, "huggingface")
    folder = source_of(spec).folder or environment.get("HF_HUB_CACHE") or Path(home, "hub")
    snapshots = Path(folder, f"models--{spec.source.replace('/', '--')}", "snapshots")
    with contextlib.suppress(OSError):
        return any(file.suffix in (".safetensors", ".bin") for file in snapshots.glob("*/*"))
    return False


def hub_command(action: str, sources: Sequence[Source]) -> list[str]:
    payload = msgspec.json.encode(sources).decode()
    return [sys.executable, "-P", "-m", f"{__package__}.hub", action, payload]


def start_download(spec: ModelSpec, environment: Mapping[str, str], log: Path) -> KeptProcess:
    command = hub_command("download", [source_of(spec)])
    own = {**environment, **STAY_HOME, **spec.env_on(environment)}
    return KeptProcess(command, own, log, grace=0, masks=spec.masks_on(environment))


def inspect_models(
    specs: Sequence[ModelSpec], environment: Mapping[str, str]
) -> dict[str, Inspection]:
    """By model name. A simulated engine has no model to look at."""
    found = {spec.name: Inspection() for spec in specs}
    by_environment = defaultdict(list)
    for spec in specs:
        if unset := spec.unset_on(environment):
            found[spec.name] = Inspection(problem=next(iter(unset.values())))
        elif spec.loads_weights:
            by_environment[frozenset(spec.env_on(environment).items())].append(spec)
    for own, group in by_environment.items():
        drafts = {spec.name: draft for spec in group if (draft := _draft_of(spec))}
        sources = list(dict.fromkeys([*map(source_of, group), *drafts.values()]))
        done = subprocess.run(
            hub_command("inspect", sources),
            env={**environment, **STAY_HOME, **dict(own)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
        )
        if done.returncode:
            last_line = done.stderr.strip().rpartition("\n")[2]
            answers = [Inspection(problem=f"looking it up failed: {last_line}")] * len(sources)
        else:
            answers = msgspec.json.decode(done.stdout.splitlines()[-1], type=list[Inspection])
        for spec in group:
            answer = answers[sources.index(source_of(spec))]
            problem = answer.problem and conceal(answer.problem, spec.masks_on(environment))
            if spec.name in drafts:
                size = weights_of(answers[sources.index(drafts[spec.name])].facts, {}).size
                answer = replace(answer, facts=replace(answer.facts, draft_bytes=size))
            found[spec.name] = replace(answer, problem=problem)
    return found
