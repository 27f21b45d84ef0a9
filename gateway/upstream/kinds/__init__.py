"""What the gateway knows of each kind of server. `openai.py` has the interface."""

from .openai import OpenAIServer
from .vllm import VllmServer

__all__ = ["VLLM", "OpenAIServer", "kind_of"]

_PLAIN, VLLM = OpenAIServer(), VllmServer()
_BY_OWNER = dict.fromkeys(
    ("sglang", "llamacpp", "openai", "openai-internal", "system", "hosted"), _PLAIN
)


def kind_of(owned_by: object) -> OpenAIServer:
    """By its entry in /v1/models. One that we do not know may be vLLM behind a proxy."""
    return _BY_OWNER.get(str(owned_by), VLLM)
