"""What the file can say."""

import json
import re
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct, field
from xxhash import xxh3_64_hexdigest

from ...routing.protocol.prices import Price
from ...routing.protocol.table import (
    DEFAULT_MAX_REQUESTS,
    Count,
    GatewaySettings,
    HostedModel,
    Port,
    ResponseSettings,
    RouteEntry,
    RoutingSettings,
    Seconds,
    Table,
)
from ...routing.protocol.tenants import OidcSettings, Tenant
from .engine_args import group_flags, parse_flags, parse_number, to_flags
from .option_files import relocate
from .variables import expand, masks, names_in, not_set
from .vllm_options import option_name

MOST_REPLICAS = 10_000
Text = Annotated[str, Meta(min_length=1)]
Replicas = Annotated[int, Meta(ge=1, le=MOST_REPLICAS)]

# `_files` is found anew by each reader. What the user wrote says whether two specs run alike.
_NOT_THE_ENGINES = ("replicas", "max_requests", "policy", "start_seconds", "aliases", "_files")
_OF_ADAPTERS = ("adapters", "adapter_folder", "_takes_adapters")  # see `ModelSpec.differences`
_ADAPTER_SLOTS = 4
_SIZE = re.compile(r"(\d{1,7}(?:\.\d+)?) ?([mgt])(i?)b?", re.IGNORECASE)
# Options under which the same prompt could mean, or lead to, another text.
_OF_THE_WEIGHTS = ("revision", "tokenizer", "template", "quantization", "dtype", "lora", "overrid")


class Scaling(Struct, frozen=True):
    max: Replicas
    min: Annotated[int, Meta(ge=0, le=MOST_REPLICAS)] = 1
    target_requests: Count | None = None
    down_seconds: Seconds = 120.0


class ModelSpec(Struct, frozen=True):
    source: Text
    name: str = ""
    replicas: Replicas | Scaling = 1
    max_requests: Count = DEFAULT_MAX_REQUESTS
    policy: Text | None = None
    gpu: Annotated[float, Meta(ge=0)] | None = None
    cpus: Annotated[float, Meta(ge=0, le=100_000)] = 0.0
    accelerator: Text | None = None
    tensor_parallel: Annotated[int, Meta(ge=1, le=1024)] = 1
    pipeline_parallel: Annotated[int, Meta(ge=1, le=1024)] = 1
    data_parallel: Annotated[int, Meta(ge=1, le=1024)] = 1
    engine: Literal["vllm", "sim"] = "vllm"
    executable: Text | None = None
    engine_args: dict[str, Any] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    start_seconds: Seconds = 1800.0
    aliases: tuple[Text, ...] = ()
    adapters: dict[str, Text] = field(default_factory=dict)
    adapter_folder: Text | None = None
    host_cache: Text | None = None
    url: Text | None = None  # Of a server that we do not run. `load_config` sets such models apart.
    key: str | None = None
    _takes_adapters: bool = False  # its engines are started so that they can load them
    _flags: tuple[str, ...] = ()  # from the command line, as they were typed
    _variables: dict[str, str] = field(default_factory=dict)  # for ${NAME} in `engine_args`
    _files: dict[str, str] = field(default_factory=dict)  # where its flags' relative paths lead

    @property
    def loads_weights(self) -> bool:
        """The simulated engine has no model to look up or download, and needs no vLLM."""
        return self.engine != "sim"

    @property
    def host_cache_bytes(self) -> int:
        """0 if it has none, or if its size cannot be read."""
        if not (size := _SIZE.fullmatch(self.host_cache or "")):
            return 0
        unit = (1024 if size[3] else 1000) ** (2 + "mgt".index(size[2].lower()))
        return int(float(size[1]) * unit)

    @property
    def context_parallel(self) -> int:
        """For prefill, which takes ranks of its own. That for decode reuses the others."""
        return parse_number(self.options.get("prefill_context_parallel_size")) or 1

    @property
    def ranks(self) -> int:
        """Of a whole replica. Each takes a GPU."""
        model_parallel = self.tensor_parallel * self.pipeline_parallel * self.context_parallel
        return model_parallel * self.data_parallel

    @property
    def scaling(self) -> Scaling:
        count = self.replicas
        return Scaling(count, count) if isinstance(count, int) else count

    @property
    def target_requests(self) -> int:
        per_engine = self.scaling.target_requests or max(1, self.max_requests // 4)
        return per_engine * self.data_parallel

    @property
    def lora_modules(self) -> tuple[str, ...]:
        """Their names, which clients may ask for while no engine runs to list them."""
        groups = (g for g in group_flags(self.flags) if option_name(g[0]) == "lora_modules")
        return tuple(filter(None, (_adapter_name(one) for group in groups for one in group[1:])))

    @property
    def has_adapters(self) -> bool:
        return bool(self.adapters or self.adapter_folder)

    @property
    def adapter_slots(self) -> int:
        """For adapters that come and go. Beside `lora_modules`, vLLM's own default stays."""
        if not self._takes_adapters:
            return 0
        usual = 1 if self.lora_modules else _ADAPTER_SLOTS
        return parse_number(self.options.get("max_loras")) or usual

    @property
    def _engines_keys(self) -> list[str]:
        return [k for k in self.__struct_fields__ if k not in (*_NOT_THE_ENGINES, *_OF_ADAPTERS)]

    @property
    def weights(self) -> str:
        """The same for two versions of a model that could finish each other's answers."""
        in_order = msgspec.to_builtins(self.engine_args, order="sorted")
        groups = group_flags(msgspec.structs.replace(self, engine_args=in_order).flags)
        own = sorted(g for g in groups if any(w in option_name(g[0]) for w in _OF_THE_WEIGHTS))
        return xxh3_64_hexdigest(msgspec.json.encode([self.source, self.engine, own]))

    @property
    def version(self) -> str:
        """It differs for two specs that do not run alike."""
        own = [getattr(self, key) for key in self._engines_keys]
        return xxh3_64_hexdigest(msgspec.json.encode(own, order="sorted"))

    def differences(self, other: "ModelSpec") -> list[str]:
        """The keys for which an engine that was started with this one cannot serve `other`.

        Adapters count only one way: an engine that can load them runs on when the last is removed.
        """
        keys = [key for key in self._engines_keys if getattr(self, key) != getattr(other, key)]
        lacks_adapters = other.has_adapters and not self._takes_adapters
        return [key.lstrip("_") for key in keys] + ["adapters"] * lacks_adapters

    def runs_like(self, other: "ModelSpec") -> bool:
        return self is other or not self.differences(other)

    @property
    def flags(self) -> list[str]:
        """With the values of variables, which `engine_args` itself only names. Never show these."""
        return self.flags_with(self._variables)

    def flags_with(self, variables: Mapping[str, str]) -> list[str]:
        flags = [*to_flags(expand(self.engine_args, variables)), *self._flags]
        return relocate(flags, lambda name: self._files.get(name, name)) if self._files else flags

    @property
    def may_hold_secrets(self) -> bool:
        return bool(self._variables)

    def env_on(self, node: Mapping[str, str]) -> dict[str, str]:
        return dict(expand(self.env, node))

    def unset_on(self, node: Mapping[str, str]) -> dict[str, str]:
        """By key of `env`, why it has no value on that node."""
        return {
            key: not_set(name, "in the node's environment")
            for key, text in self.env.items()
            for name in names_in(text)
            if name not in node
        }

    def masks_on(self, node: Mapping[str, str]) -> dict[str, str]:
        names = {name for text in self.env.values() for name in names_in(text)}
        return masks(self._variables, {name: node[name] for name in names & node.keys()})

    @property
    def options(self) -> dict[str, str]:
        """What the user has told the engine, however it was spelt."""
        return parse_flags(self.flags)


def _adapter_name(module: str) -> str:
    if not module.startswith("{"):
        return module.partition("=")[0]
    try:
        return str(json.loads(module)["name"])
    except (ValueError, KeyError):
        return ""  # vLLM will say what is wrong with it


class PortRange(Struct, frozen=True):
    first: Annotated[int, Meta(ge=1024, le=65535)] = 21000
    last: Port = 21999


class Config(Struct, frozen=True):
    models: tuple[ModelSpec, ...] = ()
    gateway: GatewaySettings = field(default_factory=GatewaySettings)
    routing: RoutingSettings = field(default_factory=RoutingSettings)
    engine_ports: PortRange = field(default_factory=PortRange)
    routes: tuple[RouteEntry, ...] = ()
    tenants: tuple[Tenant, ...] = ()
    store: str | None = None
    responses: ResponseSettings | None = None
    prices: dict[str, Price] = field(default_factory=dict)
    oidc: OidcSettings | None = None
    _hosted: tuple[HostedModel, ...] = ()
    _variables: tuple[str, ...] = ()

    @property
    def hosted(self) -> tuple[HostedModel, ...]:
        return self._hosted

    def table(self, file: str, file_note: str) -> Table:
        """What gateways need of the file, whoever starts the models."""
        return Table(
            self.gateway,
            self.routing,
            routes=self.routes,
            tenants=self.tenants,
            store=self.store,
            responses=self.responses,
            file=file,
            file_note=file_note,
            hosted=self._hosted,
            prices=self.prices,
            oidc=self.oidc,
        )

    @property
    def keeps_data_locally(self) -> bool:
        return self.store is None and bool(self.tenants or self.responses)

    @property
    def variables(self) -> tuple[str, ...]:
        """The names of all that the file takes from an environment, ours or a node's."""
        on_nodes = (name for model in self.models for name in names_in(str(model.env)))
        return tuple(sorted({*self._variables, *on_nodes}))
