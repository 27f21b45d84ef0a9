"""What vLLM's server adds to a plain one: metrics, priorities, and words of its own."""

import secrets
from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from ....routing.balance import vllm_metrics
from ....routing.outcome import EngineError
from ...routes import Route
from .openai import OpenAIServer

# On the other routes, vLLM takes a priority only from the body.
_READ_THE_HEADER = ("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages")
_OF_AN_ADAPTER = b'{"type":"error","error":{"type":"adapter_error"'  # From our part in the engine.


class VllmServer(OpenAIServer):
    full_phrases = OpenAIServer.full_phrases + rb"|currently busy|backlog limit"
    too_long_phrases = OpenAIServer.too_long_phrases + (
        rb"|maximum model length|(exceeds the|greater than) max_(model_len|total_tokens)"
    )
    read_metrics = staticmethod(vllm_metrics.read_metrics)

    def read_error(self, status: int, body: bytes) -> EngineError:
        error = super().read_error(status, body)
        return replace(error, is_of_adapter=body.startswith(_OF_AN_ADAPTER))

    def with_priority(
        self, number: int, route: Route, fields: Mapping[str, Any]
    ) -> tuple[dict[str, object], bytes]:
        """Where the header will do, only a body that says otherwise is changed."""
        needs_field = route.path not in _READ_THE_HEADER and route.computes and not route.upload
        said = fields.get("priority", 0 if needs_field else number)
        is_right = type(said) is int and said == number
        return {} if is_right else {"priority": number}, b"X-Vllm-Priority: %d\r\n" % number

    def pulling_from(self, address: tuple[str, int]) -> dict[str, object]:
        """The change to a body by which an engine takes what a peer has of the prompt."""
        source = {"remote_host": address[0], "remote_port": address[1]}
        named = source | {"kv_request_id": secrets.token_hex(16)}
        return {"kv_transfer_params": {"remote_kv_source": named}}
