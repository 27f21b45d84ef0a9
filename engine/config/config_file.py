"""From the file to a checked `Config`."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from msgspec.structs import replace

from ...routing.balance.policies import PolicyError, load_policy
from ...routing.protocol.hosts import is_address
from ...routing.protocol.store_address import NO_STORE, parse_store
from ...routing.protocol.table import TlsFiles
from .engine_args import SIZES, objection
from .hosted import as_hosted, hosted_problems
from .names import name_problems
from .option_files import files_in, find
from .prices import price_problems
from .spec import Config, ModelSpec
from .tenants import settle_tenant, sign_in_problems, tenant_problems
from .typed_yaml import Document, Where
from .variables import names_in
from .vllm_options import option_name

_RESERVED_ENV = {
    "CUDA_VISIBLE_DEVICES": "Ray picks the cards. Set `gpu`, and limit Ray's when you start it",
    "VLLM_API_KEY": "Put clients' keys in WARMGATE_API_KEYS",
    "WARMGATE_CLUSTER_TOKEN": "Set it where `warmgate serve` runs",
}
_NO_FILE = re.compile("true|false|yes|no|on|off|none", re.IGNORECASE)
_URL_SECRETS = re.compile(r"://[^/\s]*@|\?\S*")
_HOST = re.compile(r"[\w*-]+(\.[\w*-]+)*", re.ASCII)
_RUST = "VLLM_USE_RUST_FRONTEND"
_PREFILL = "prefill_context_parallel_size"
_KEEP_NO_PREFIX = {"enable_prefix_caching": "false", "runner": "pooling"}
_LASTING_LIMITS = ("tokens_per_day", "cost_per_month")
_HUB_NAME = re.compile(r"[\w-][\w.-]*/[\w.-]+(@[\w./-]+)?")


def load_config(path: Path, *, with_models: bool = True, runs_here: bool = False) -> Config:
    """`runs_here`: this machine is the only node, so `env` takes its variables from us."""
    document = Document(path, Config, os.environ)
    config, folder = document.value, path.absolute().parent
    own = [index for index, model in enumerate(config.models) if model.url is None]
    if with_models and not own:
        how = "For models with a `url` alone, use `warmgate proxy`." * bool(config.models)
        raise document.error(
            ("models",), f"list at least one, as `- source: ORG/MODEL`. {how}".strip()
        )
    if own and not with_models:
        why = "`proxy` learns models from its upstreams. Leave it out, or give it a `url`."
        raise document.error(("models", own[0]), why)
    models = settled_models(document, folder)
    for where, problem in problems_of(document, models):
        raise document.error(where, problem)
    tenants = tuple(map(settle_tenant, config.tenants))
    for index, model in enumerate(models if runs_here else ()):
        for key, problem in model.unset_on(os.environ).items():
            raise document.error(("models", index, "env", key), problem)
    gateway = config.gateway
    if gateway.access_log not in (None, "-"):
        gateway = replace(gateway, access_log=str(folder / str(gateway.access_log)))
    if tls := gateway.tls:
        cert, key = (str(folder / os.path.expanduser(name)) for name in (tls.cert, tls.key))
        gateway = replace(gateway, tls=TlsFiles(cert, key))
    config = replace(config, store=_store_of(config), _variables=tuple(document.variables))
    config = replace(config, _hosted=tuple(as_hosted(one) for one in models if one.url))
    return replace(
        config, models=tuple(models[index] for index in own), gateway=gateway, tenants=tenants
    )


def settled_models(document: Document[Config], folder: Path) -> tuple[ModelSpec, ...]:
    bound = (_bind(model, document.variables) for model in document.value.models)
    return tuple(settle(model, [folder, Path.cwd()]) for model in bound)


def problems_of(
    document: Document[Config], models: Sequence[ModelSpec]
) -> Iterator[tuple[Where, str]]:
    config = document.value
    yield from _problems(config, models, document)
    tenants = tuple(map(settle_tenant, config.tenants))
    yield from tenant_problems(tenants, models, config.routes, document)
    yield from price_problems(config, models)


def load_store(path: Path) -> str | None:
    """From a file of `serve` or of `proxy`."""
    document = Document(path, Config, os.environ)
    for where, problem in _store_problems(document.value):
        raise document.error(where, problem)
    return _store_of(document.value)


def _store_of(config: Config) -> str | None:
    return NO_STORE if (config.store or "").strip().lower() == NO_STORE else config.store


def _bind(model: ModelSpec, variables: Mapping[str, str]) -> ModelSpec:
    names = variables.keys() & names_in(str(model.engine_args))
    return replace(model, _variables={name: variables[name] for name in sorted(names)})


def settle(model: ModelSpec, folders: Sequence[Path]) -> ModelSpec:
    """Engines run elsewhere, so a path is made absolute, from the first folder that has it."""
    if model.url:
        return replace(model, name=model.name or model.source)
    executable = model.executable
    if executable and "/" in executable:
        executable = find(executable, folders)

    def on_nodes(name: str) -> str:
        """It need not be there yet, nor on this machine."""
        return os.path.normpath(folders[0] / os.path.expanduser(find(name, folders)))

    adapters = {
        name: find(source, folders) if _HUB_NAME.fullmatch(source) else on_nodes(source)
        for name, source in model.adapters.items()
    }
    is_asked = model.has_adapters or model.options.get("enable_lora") == "true"
    return replace(
        model,
        name=model.name or model.source,
        source=find(model.source, folders),
        executable=executable,
        adapters=adapters,
        adapter_folder=model.adapter_folder and on_nodes(model.adapter_folder),
        _files=files_in(model.flags, folders),
        _takes_adapters=(is_asked or not model.loads_weights) and not _against_adapters(model),
    )


def _against_adapters(model: ModelSpec) -> str | None:
    """The option with which vLLM loads none while it runs."""
    if model.options.get("enable_lora") == "false":
        return "enable_lora"
    return "api_server_count" if model.options.get("api_server_count", "1") != "1" else None


def _problems(
    config: Config, models: Sequence[ModelSpec], document: Document[Config]
) -> Iterator[tuple[Where, str]]:
    if config.engine_ports.first > config.engine_ports.last:
        yield ("engine_ports",), "`first` is above `last`."
    if _NO_FILE.fullmatch(config.gateway.access_log or ""):
        how = 'Write a path, "-" for the standard output, or nothing for no log.'
        yield ("gateway", "access_log"), f"this would be taken for a file's name. {how}"
    for key in ("allowed_hosts", "media_hosts"):
        for index, host in enumerate(getattr(config.gateway, key)):
            if not (_HOST.fullmatch(host) or is_address(host)):
                how = "write a name or an address alone, with no scheme, port or path"
                yield ("gateway", key, index), f'{how}. "*.example.com" stands for many names.'
    yield from _policy_problems(("routing", "policy"), config.routing.policy)
    yield from _store_problems(config)
    yield from sign_in_problems(config)
    yield from name_problems(models, config.routes, document.line)
    for index, model in enumerate(models):
        here = ("models", index)
        secret_parts = " ".join(_URL_SECRETS.findall(f"{model.source} {model.name}"))
        if any(value and value in secret_parts for value in document.variables.values()):
            shown = "a source and a name are shown to everyone. Put the URL's secret in `env`."
            yield (*here, "source"), shown
        yield from _policy_problems((*here, "policy"), model.policy)
        for where, problem in (*hosted_problems(model), *_model_problems(model)):
            yield (*here, *where), problem


def _store_problems(config: Config) -> Iterator[tuple[Where, str]]:
    if (url := _store_of(config)) == NO_STORE:
        needs = {"responses": config.responses}
        limits = [tenant.limits for tenant in config.tenants if tenant.limits]
        lasting = {key: any(getattr(one, key) for one in limits) for key in _LASTING_LIMITS}
        for name in (name for name, is_set in (needs | lasting).items() if is_set):
            yield ("store",), f"`none` keeps nothing, and `{name}` needs a store. Drop one of them."
        return
    try:
        if url is not None:
            parse_store(url)
    except ValueError as error:
        yield ("store",), str(error)


def _policy_problems(where: Where, name: str | None) -> Iterator[tuple[Where, str]]:
    try:
        if name:
            load_policy(name)
    except PolicyError as error:
        yield where, str(error)


def _model_problems(model: ModelSpec) -> Iterator[tuple[Where, str]]:
    for key in model.engine_args:
        name = option_name(key)
        is_idle = name in SIZES and model.options.get(name) == "1" == str(
            getattr(model, SIZES[name])
        )
        if not is_idle and (why := objection(name, model.options.get(name))):
            yield ("engine_args", key), f"this cannot be passed to vLLM. {why}."
    if model.has_adapters and (option := _against_adapters(model)):
        yield ("engine_args", option), "with this, vLLM cannot load `adapters`. Leave it out."
    for key in model.env.keys() & _RESERVED_ENV:
        yield ("env", key), f"this cannot be set for one model. {_RESERVED_ENV[key]}."
    if model.env.get(_RUST, "0") not in ("0", "auto"):
        why = "vLLM's Rust server cannot run the guard that closes an engine's port"
        yield ("env", _RUST), f"{why}. Leave it out."
    for key in [key for key in model.env if not key or "=" in key]:
        yield ("env", key), "write it as `NAME: value`."
    if model.name.startswith("-") or model.source.startswith("-"):
        yield ("source",), "a name or a source cannot start with `-`."
    yield from _host_cache_problems(model)
    if model.scaling.min > model.scaling.max:
        yield ("replicas",), "`min` is above `max`."
    if model.cpus > 1 and model.cpus % 1:
        yield ("cpus",), "Ray reserves a part of one CPU, or whole CPUs. Round it."
    if model.gpu == 0 and model.accelerator:
        yield ("accelerator",), "`accelerator` asks for a GPU, and `gpu: 0` for none. Drop one."
    if model.gpu and not 0.01 <= model.gpu <= 1:
        yield (
            ("gpu",),
            "`gpu` is per rank: 0, or a share from 0.01 to 1. "
            "For several GPUs, set `tensor_parallel` or `pipeline_parallel`.",
        )
    for name, problem in option_problems(model):
        yield ("engine_args", name), problem
    if model.gpu and model.gpu < 1:
        sizes = {key: getattr(model, key) for key in SIZES.values()}
        for key, size in (sizes | {_PREFILL: model.context_parallel}).items():
            if size > 1:
                yield (
                    ("gpu",),
                    f"`gpu: {model.gpu:g}` cannot go with `{key}: {size}`: each rank needs a "
                    f"card of its own. Write `gpu: 1`, or drop `{key}`.",
                )
        if "gpu_memory_utilization" in model.options:
            yield (
                ("engine_args", "gpu_memory_utilization"),
                f"`gpu: {model.gpu:g}` already sets the engine's memory. "
                "Drop `gpu_memory_utilization`, and change `gpu`.",
            )


def _host_cache_problems(model: ModelSpec) -> Iterator[tuple[Where, str]]:
    if not model.host_cache:
        return
    if not model.host_cache_bytes:
        yield ("host_cache",), "write a size with its unit, like 200GiB."
    against = model.options.keys() & {"kv_transfer_config", "kv_offloading_size"}
    against |= {name for name, value in _KEEP_NO_PREFIX.items() if model.options.get(name) == value}
    for name in sorted(against):
        yield ("engine_args", name), "this cannot go with `host_cache`. Drop one of them."


def option_problems(model: ModelSpec) -> Iterator[tuple[str, str]]:
    """Of the options that placement counts on."""
    options = model.options
    if not _is_share(options.get("gpu_memory_utilization", "1")):
        yield "gpu_memory_utilization", "write a share above 0, and at most 1."
    if not re.fullmatch(r"[1-9]\d{0,2}", options.get(_PREFILL, "1")):
        yield _PREFILL, "write a whole number from 1 to 999."


def _is_share(text: str) -> bool:
    try:
        return 0 < float(text) <= 1
    except ValueError:
        return False
