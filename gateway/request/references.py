"""Refuses a Responses request that refers to state which neither we nor an engine keeps."""

from typing import Any

from ..errors import no_background, not_supported

_FIELDS = {
    "conversation": "Send `previous_response_id`, or the whole conversation in `input`.",
    "prompt": "Send the prompt's text in `instructions`.",
    "context_management": "Shorten `input` yourself, or send `truncation: auto`.",
}
_WHOLE_ITEM = "Send the item itself, which most SDKs do with `store: false`."
_SUMMARY = "Send a summary of the earlier turns as a message."
_ITEMS = {"item_reference": _WHOLE_ITEM, "compaction": _SUMMARY, "compaction_trigger": _SUMMARY}


def check_references(document: dict[str, Any]) -> None:
    if document.get("background"):
        raise no_background("background")
    for name, instead in _FIELDS.items():
        if document.get(name):
            raise not_supported(f"`{name}` is", instead, name)
    for item in _objects(document.get("input")):
        kind = item.get("type") or ("item_reference" if "role" not in item and "id" in item else "")
        if type(kind) is str and kind in _ITEMS:
            raise not_supported(f"An item of the type `{kind}` is", _ITEMS[kind], "input")
        for part in (*_objects(item.get("content")), *_objects(item.get("output"))):
            if part.get("file_id"):
                raise not_supported("A `file_id` is", "Send its text, or a data: URL.", "input")
    for tool in _objects(document.get("tools")):
        container = tool.get("container")
        has_files = container.get("file_ids") if type(container) is dict else container
        if has_files or tool.get("vector_store_ids") or tool.get("connector_id"):
            what = "A tool with stored files, a container or a connector is"
            raise not_supported(what, "Offer a function that your client runs.", "tools")


def _objects(value: object) -> list[dict[str, Any]]:
    return [one for one in value if type(one) is dict] if type(value) is list else []
