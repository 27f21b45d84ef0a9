"""Refuses the fields by which a tenant would reach past its own request, into an engine."""

from collections.abc import Mapping
from typing import Any

from ..errors import Refusal, not_supported

# They name another engine to connect to, or blocks to hold, and can stand in for the prompt.
_TRANSFERS = ("kv_transfer_params", "ec_transfer_params")
# The other keys of `vllm_xargs` are for a model or a logits processor, within the one request.
_ENGINES_OWN = (*_TRANSFERS, "kv_cache_report_mode", "prefix_lm_len", "segment_lengths", "warmgate")


def check_steering(fields: Mapping[str, Any]) -> None:
    for name in _TRANSFERS:
        if fields.get(name):
            raise not_supported(f"For a tenant, `{name}` is", "Leave it out.", name)
    for name in ("vllm_xargs", "stream_options"):
        # One that is too large to read could hide any key, or keep a stream's usage from us.
        if not isinstance(fields.get(name) or {}, dict):
            raise Refusal(400, "invalid_type", f"`{name}` must be a small object.", param=name)
    for key in fields.get("vllm_xargs") or ():
        if key.startswith(_ENGINES_OWN):
            what = f"For a tenant, `vllm_xargs.{key[:64]}` is"
            raise not_supported(what, "Leave it out.", "vllm_xargs")
