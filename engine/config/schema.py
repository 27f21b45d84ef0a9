"""The JSON Schema of the file, for editors: python -m warmgate.engine.config.schema"""

import json
from typing import Any

import msgspec

from .spec import Config
from .variables import REFERENCE

_VARIABLE = {"type": "string", "pattern": REFERENCE.pattern}
_PLAIN = {"type": ["string", "number", "boolean"]}  # a key that takes text keeps these as typed


def schema() -> dict[str, Any]:
    made = msgspec.json.schema(Config)
    for section in made["$defs"].values():
        section.pop("description", None)  # docstrings are for those who read the code
        own = section["properties"].items()
        section["properties"] = {k: _as_read(v) for k, v in own if not k.startswith("_")}
        section["additionalProperties"] = False
    made["$defs"]["Config"]["patternProperties"] = {"^x-": {}}
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **made}


def _as_read(kind: dict[str, Any]) -> dict[str, Any]:
    """Wherever the file takes a number or a switch, it also takes `${NAME}`."""
    kind = kind | {
        key: _as_read(kind[key])
        for key in ("items", "additionalProperties")
        if isinstance(kind.get(key), dict)
    }
    if "anyOf" in kind:
        return kind | {"anyOf": list(map(_as_read, kind["anyOf"]))}
    if kind.get("type") == "string":
        return kind | _PLAIN
    if "enum" in kind:  # The letter case of a fixed word does not matter.
        kind["enum"] = [case(w) for case in (str.lower, str.title, str.upper) for w in kind["enum"]]
    if "enum" in kind or kind.get("type") in ("integer", "number", "boolean"):
        default = {"default": kind.pop("default")} if "default" in kind else {}
        return {"anyOf": [kind, _VARIABLE], **default}
    return kind


if __name__ == "__main__":
    print(json.dumps(schema(), indent=1))
