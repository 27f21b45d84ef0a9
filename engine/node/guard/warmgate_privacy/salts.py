"""Puts a tenant's salt where vLLM's API has no field for it."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

current: ContextVar[str] = ContextVar("salt", default="")
_MODALITIES = ("image", "video", "audio")


def salt_prompts(engine: Any) -> None:
    """Every route computes through one of these two methods of the engine's client."""
    for name in ("generate", "encode"):
        setattr(engine, name, _changing(getattr(engine, name), _with_salt))


def salt_media(engine: Any) -> None:
    """Its caches of processed and of encoded media go by a hash that leaves the salt out."""
    if engine.model_config.is_multimodal_model:
        for name in ("process_for_engine", "process_for_engine_async"):
            method = getattr(engine.renderer, name)
            setattr(engine.renderer, name, _changing(method, _with_media_salt))


def _changing(method: Callable[..., Any], change: Callable[[Any], Any]) -> Callable[..., Any]:
    def changed(*arguments: Any, **options: Any) -> Any:
        if arguments:
            return method(change(arguments[0]), *arguments[1:], **options)
        return method(**{k: change(v) if k == "prompt" else v for k, v in options.items()})

    return changed


def _with_salt(prompt: Any) -> Any:
    if not (salt := current.get()):
        return prompt
    if not isinstance(prompt, dict):
        raise ValueError("This vLLM cannot keep a tenant's cache private for this request.")
    if prompt.get("decoder_prompt"):
        return {**prompt, "decoder_prompt": _with_salt(prompt["decoder_prompt"])}
    return {**prompt, "cache_salt": prompt.get("cache_salt") or salt}


def _with_media_salt(prompt: Any) -> Any:
    """The media are decoded by now, so their options for decoding go only into their hashes."""
    if not isinstance(prompt, dict):
        return prompt
    if "encoder_prompt" in prompt:
        return {**prompt, "encoder_prompt": _with_media_salt(prompt["encoder_prompt"])}
    salt = prompt.get("cache_salt") or current.get()
    if not (salt and prompt.get("multi_modal_data")):
        return prompt
    options = prompt.get("media_io_kwargs") or {}
    salted = {name: {**options.get(name, {}), "cache_salt": salt} for name in _MODALITIES}
    return {**prompt, "media_io_kwargs": {**options, **salted}}
