"""What the file can say."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from ..routing.table import DEFAULT_MAX_REQUESTS, Count, GatewaySettings, Port, RoutingSettings
from .engine_args import parse_flags, to_flags

Text = Annotated[str, Meta(min_length=1)]


class ModelSpec(Struct, frozen=True):
    source: Text
    name: str = ""
    replicas: Annotated[int, Meta(ge=1, le=10_000)] = 1
    max_requests: Count = DEFAULT_MAX_REQUESTS
    policy: Text | None = None
    gpu: Annotated[float, Meta(ge=0)] | None = None
    cpus: Annotated[float, Meta(ge=0, le=100_000)] = 0.0
    accelerator: Text | None = None
    tensor_parallel: Annotated[int, Meta(ge=1, le=1024)] = 1
    pipeline_parallel: Annotated[int, Meta(ge=1, le=1024)] = 1
    engine: Literal["vllm", "sim"] = "vllm"
    executable: Text | None = None
    engine_args: dict[str, Any] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    _flags: tuple[str, ...] = ()  # from the command line, as they were typed

    @property
    def ranks(self) -> int:
        return self.tensor_parallel * self.pipeline_parallel

    @property
    def flags(self) -> list[str]:
        return [*to_flags(self.engine_args), *self._flags]

    @property
    def options(self) -> dict[str, str]:
        """What the user has told the engine, however it was spelt."""
        return parse_flags(self.flags)


class PortRange(Struct, frozen=True):
    first: Annotated[int, Meta(ge=1024, le=65535)] = 21000
    last: Port = 21999


class Config(Struct, frozen=True):
    models: tuple[ModelSpec, ...] = ()
    gateway: GatewaySettings = field(default_factory=GatewaySettings)
    routing: RoutingSettings = field(default_factory=RoutingSettings)
    engine_ports: PortRange = field(default_factory=PortRange)
