"""A `vllm serve` line as a `Config`. What is ours to set becomes our own keys."""

import difflib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from msgspec import Struct
from msgspec.structs import replace

from ...routing.protocol.secrets import split_secrets
from . import yaml_nodes
from .config_file import option_problems, settle
from .engine_args import (
    PLACEMENT,
    SIZES,
    flag_of,
    group_flags,
    objection,
    parse_flags,
    split_group,
    to_flags,
)
from .errors import FileError
from .retired import is_retired
from .spec import Config, ModelSpec
from .vllm_options import kind_of, known_options, option_name

_OF_THE_GATEWAY = ("host", "port", "api_key")
_OURS = {*SIZES, *PLACEMENT, *_OF_THE_GATEWAY, "model", "served_model_name", "hf_token"}
_OURS |= {"device_ids"}
_NOTICES = {
    "api_key": "--api-key closes the gateway. Other users can read a command line, so "
    "WARMGATE_API_KEYS is the safer place for it.",
    "hf_token": "--hf-token reaches vLLM as HF_TOKEN, and not on its command line.",
    "device_ids": "--device-ids limits the cards of a private Ray. On a cluster, set "
    "CUDA_VISIBLE_DEVICES where you start Ray.",
    "allowed_origins": "Browsers reach the gateway, so --allowed-origins has no effect. Set "
    "`gateway.cors_origins` in a file.",
}

Given = dict[str, list[str]]  # by option, the values that it had last


class Line(Struct, frozen=True):
    config: Config
    notices: list[str] = []  # of what means something else here
    api_keys: list[str] = []
    cards: list[str] = []


def read_line(model: ModelSpec, flags: Sequence[str], file: Path | None = None) -> Line:
    """`model` has what warmgate's own flags say, and maybe no source. `file`: vLLM's --config."""
    groups = group_flags([*(_flags_in(file) if file else ()), *flags])
    given = {option_name(flag): values for flag, values in map(split_group, groups)}
    if model.source and "model" in parse_flags(flags):
        raise FileError(f"The model is given twice: as {model.source}, and with --model.")
    ours = _OURS
    for name in given.keys() & SIZES:
        model = replace(model, **{SIZES[name]: _whole(given, name, 1024)})
    if model.data_parallel > 1:
        ours = ours | {"api_server_count"}  # it counted the servers of all ranks
    for name in given.keys() - ours - {"task"}:
        if why := objection(name):
            raise FileError(f"{flag_of(name)} cannot be passed to vLLM. {why}.")
    passed = [word for group in groups if option_name(group[0]) not in ours for word in group]
    model = replace(model, source=model.source or _source(given), _flags=tuple(passed))
    if "served_model_name" in given:
        name, *aliases = dict.fromkeys(_values(given, "served_model_name"))
        model = replace(model, name=name, aliases=tuple(aliases))
    if token := given.get("hf_token"):
        # As a variable, it is hidden in the engine's log and kept out of Ray's store.
        model = replace(model, env={"HF_TOKEN": token[0]}, _variables={"HF_TOKEN": token[0]})
    for name, problem in option_problems(model):
        raise FileError(f"{flag_of(name)}: {problem}")
    config = Config((settle(model, [Path.cwd(), *([file.absolute().parent] if file else ())]),))
    gateway = config.gateway
    if "host" in given:
        gateway = replace(gateway, host=_values(given, "host")[0] or "0.0.0.0")
    if "port" in given:
        gateway = replace(gateway, port=_whole(given, "port", 65535))
    cards = _values(given, "device_ids")[0].split(",") if "device_ids" in given else []
    notices = list(_notices(given, ours, model))
    return Line(replace(config, gateway=gateway), notices, _api_keys(given), cards)


def is_vllms_file(path: Path, has_model: bool) -> bool:
    """Both programs call their file `--config`. Ours has keys that vLLM's never has."""
    try:
        keys = _read(path) if path.is_file() else None  # a pipe can be read only once
    except FileError:
        keys = None
    if keys is None:
        return has_model
    has_ours = any(key in Config.__struct_fields__ for key in keys)
    return not has_ours and (has_model or isinstance(keys.get("model"), str))


def _read(path: Path) -> dict[str, Any]:
    """With YAML's own idea of each value, as vLLM reads it."""
    text = yaml_nodes.read_text(path)
    try:
        keys = yaml.safe_load(text)
    except yaml.YAMLError as error:
        raise yaml_nodes.syntax_error(path, text, error) from None
    except (ValueError, RecursionError) as error:
        raise FileError(f"{path}: a value cannot be read ({error}). Put it in quotes.") from None
    if not isinstance(keys, dict):
        raise FileError(f"{path}:1: write vLLM's options as `max-model-len: 8000`, one on a line.")
    return {str(key).lstrip("-"): value for key, value in keys.items()}


def _flags_in(path: Path) -> list[str]:
    def plain(value: Any) -> Any:
        return value if isinstance(value, bool | list | dict | None) else str(value)

    args = {key: plain(value) for key, value in _read(path).items()}
    try:
        return to_flags({k: v for k, v in args.items() if v or option_name(k) not in _OURS})
    except (TypeError, ValueError):
        raise FileError(f"{path}: a nested value is not JSON. Put dates in quotes.") from None


def _values(given: Given, name: str) -> list[str]:
    if not given[name]:
        raise FileError(f"{flag_of(name)} needs a value.")
    return given[name]


def _whole(given: Given, name: str, most: int) -> int:
    text = _values(given, name)[0]
    if not text.isdecimal() or len(text) > 9 or not 1 <= int(text) <= most:
        raise FileError(f"{flag_of(name)} needs a number from 1 to {most}.")
    return int(text)


def _source(given: Given) -> str:
    if "model" not in given or not _values(given, "model")[0]:
        raise FileError("Give the model first, as in `warmgate serve ORG/MODEL`, or -c FILE.")
    return given["model"][0]


def _api_keys(given: Given) -> list[str]:
    keys = _values(given, "api_key") if "api_key" in given else []
    if any(split_secrets(key) != [key] for key in keys):
        raise FileError("--api-key: a key cannot be empty, hold a comma, or start with #.")
    return keys


def _notices(given: Given, ours: set[str], model: ModelSpec) -> Iterator[str]:
    placing = (name for name in given if name in PLACEMENT or name == "api_server_count")
    if left_out := [flag_of(name) for name in placing if name in ours and given[name] != ["mp"]]:
        yield (
            f"warmgate places every rank itself, so it leaves out {', '.join(left_out)}. "
            "Run this line once for the whole cluster, with --ray-address if it has several nodes."
        )
    yield from (_NOTICES[name] for name in given if name in _NOTICES)
    for name in given if model.loads_weights else ():
        if not (kind_of(name) or is_retired(name.removeprefix("no_"))):
            near = difflib.get_close_matches(name, known_options(), 1, cutoff=0.8)
            hint = f" Did you mean {flag_of(near[0])}?" if near else ""
            yield f"warmgate does not know {flag_of(name)}, and passes it to vLLM as typed.{hint}"
