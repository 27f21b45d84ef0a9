"""Looks a model up, or downloads it. It runs as a program, in that model's own environment.

python -m warmgate.engine.node.hub inspect|download SOURCES_AS_JSON
"""

import difflib
import functools
import glob
import json
import os
import re
import sys
from concurrent import futures
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import msgspec
from huggingface_hub import constants
from huggingface_hub.errors import HfHubHTTPError, HFValidationError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from ..decisions.models.checkpoint import WEIGHTS_SUFFIXES, Checkpoint
from ..decisions.models.facts import Inspection, facts_from_config
from .sources import Source

_HUB_NAME = re.compile(r"[\w.-]+(/[\w.-]+)?")
_MALFORMED = "{} is neither a folder nor a name like ORG/MODEL."
_IS_A_URL = (
    "its source is a web address, from which vLLM loads no model. For a model on the hub, write "
    "ORG/MODEL. For a server that already runs, use `warmgate proxy --upstream URL`."
)
_TIMEOUT_SECONDS = 8


def inspect(source: Source) -> Inspection:
    try:
        return _inspect(source)
    except HFValidationError:
        return Inspection(problem=_MALFORMED.format(source.name), is_certain=True)
    except (OSError, AttributeError) as error:
        return Inspection(problem=f"{source.name} cannot be read: {error}.")


def _inspect(source: Source) -> Inspection:
    path = Path(source.name)
    if path.is_dir():
        return _inspect_folder(source, path)
    if re.match("https?://", source.name, re.I) and not source.name.endswith(".gguf"):
        return Inspection(problem=_IS_A_URL, is_certain=True)
    if path.exists() or ":" in source.name or os.environ.get("VLLM_USE_MODELSCOPE"):
        return Inspection()  # a GGUF file, a bucket or another hub: vLLM knows best
    if source.name.startswith((".", "/", "~")) or not _HUB_NAME.fullmatch(source.name):
        return Inspection(problem=_MALFORMED.format(source.name))
    validate_repo_id(source.name)
    cached = _cached(source)
    try:
        return _inspect_on_hub(source, cached)
    except HfHubHTTPError as error:
        status = error.response.status_code
        if cached is None and status in (401, 403, 404):
            return Inspection(problem=_not_found(source, status), is_certain=status == 404)
        why = f"it answers {status}"
    except Exception as error:  # each version of the library has other errors for no connection
        why = "HF_HUB_OFFLINE is set" if constants.HF_HUB_OFFLINE else type(error).__name__
    return _without_hub(source, cached, why)


def _without_hub(source: Source, cached: Inspection | None, why: str) -> Inspection:
    if cached:
        return msgspec.structs.replace(cached, offline=True)
    return Inspection(
        problem=f"{source.name} is not in this machine's cache, and the model hub cannot be asked "
        f"({why}). Check the name, let it reach the hub, or give a folder as the source."
    )


def _inspect_folder(source: Source, *folders: Path) -> Inspection:
    """Under `download_dir`, the weights lie apart from the config."""
    paths = {
        str(path.relative_to(folder)): path
        for folder in folders
        for path in (*folder.glob("*"), *folder.glob("*/*.safetensors"))
        if path.is_file()
    }
    sizes = {name: path.stat().st_size for name, path in paths.items()}
    try:
        files = Checkpoint(sizes, lambda name: json.loads(paths[name].read_bytes()))
        if (config := files.config()) is not None:
            return Inspection(facts_from_config(config, 0, files.size(source.load_format)))
        is_model = not source.has_config or any(n.endswith(".gguf") for n in sizes)
    except ValueError:
        is_model = "params.json" in sizes
    problem = f"{folders[0]} has no readable config.json, so it is not a model."
    return Inspection(problem="" if is_model else problem)


def _cached(source: Source) -> Inspection | None:
    repository = f"models--{source.name.replace('/', '--')}"
    caches = [Path(one, repository) for one in (constants.HF_HUB_CACHE, source.folder) if one]
    revision = source.revision or "main"
    refs = (cache / "refs" / revision for cache in caches)
    commit = next((ref.read_text().strip() for ref in refs if ref.is_file()), revision)
    folders = [cache / "snapshots" / commit for cache in caches]
    files = (path for folder in folders for path in folder.rglob("*") if path.exists())
    if not any(path.suffix in WEIGHTS_SUFFIXES or not source.wants_weights for path in files):
        return None
    inspection = _inspect_folder(source, *folders)
    return None if inspection.problem else inspection


def _inspect_on_hub(source: Source, cached: Inspection | None) -> Inspection:
    info = hub.model_info(
        source.name, revision=source.revision, files_metadata=True, timeout=_TIMEOUT_SECONDS
    )
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or ()}
    files = Checkpoint(sizes, functools.partial(_fetch_json, source))
    if (config := files.config()) is None:
        return Inspection()
    size = files.size(source.load_format) or (cached.facts.file_bytes if cached else 0)
    missing = [
        name
        for name in files.weights(source.load_format)
        if source.wants_weights
        and not hub.try_to_load_from_cache(source.name, name, source.folder, info.sha)
    ]
    parameters = info.safetensors.total if info.safetensors else 0
    return Inspection(facts_from_config(config, parameters, size), missing=tuple(missing))


def _fetch_json(source: Source, name: str) -> Any:
    path = hub.hf_hub_download(source.name, name, revision=source.revision)
    return json.loads(Path(path).read_bytes())


def _not_found(source: Source, status: int) -> str:
    folders = Path(constants.HF_HUB_CACHE).glob("models--*")
    known = [folder.name.removeprefix("models--").replace("--", "/") for folder in folders]
    near = difflib.get_close_matches(source.name, set(known) - {source.name}, 1, cutoff=0.8)
    revision = f" at revision {source.revision}" if source.revision else ""
    return (
        f"the model hub has no {source.name}{revision} that we may read (it answers {status}), "
        f"and there is no such folder. {f'Did you mean {near[0]}? ' if near else ''}"
        "Check the name; for a private or gated model, set HF_TOKEN."
    )


def _inspect_all(sources: list[Source]) -> None:
    """The library retries for minutes, so whatever is not back in time is judged by the cache."""
    pool = futures.ThreadPoolExecutor(len(sources))
    asked = {source: pool.submit(inspect, source) for source in sources}
    futures.wait(asked.values(), _TIMEOUT_SECONDS + 2)
    answers = [
        one.result() if one.done() else _without_hub(source, _cached(source), "it does not answer")
        for source, one in asked.items()
    ]
    print(msgspec.json.encode(answers).decode(), flush=True)
    os._exit(0)  # without waiting for the threads


if __name__ == "__main__":
    wanted = msgspec.json.decode(sys.argv[2], type=list[Source])
    if sys.argv[1] == "inspect":
        _inspect_all(wanted)
    for one in wanted:
        if (found := inspect(one)).problem:
            sys.exit(found.problem)
        if names := list(map(glob.escape, found.missing)):
            hub.snapshot_download(
                one.name, revision=one.revision, cache_dir=one.folder, allow_patterns=names
            )
