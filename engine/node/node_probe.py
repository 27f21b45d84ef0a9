"""Prints the versions on a node, and which packages are broken there.

Its text is sent to the node and run with `python -c`, so it needs no warmgate and no matching one.
"""

import importlib
import importlib.metadata
import json
import platform

# It is raised when a controller must replace the actors and engines of earlier releases.
ACTOR_PROTOCOL = 2

ACTORS_NEED = ("msgspec", "orjson", "prometheus_client", "psutil", "xxhash", "yaml", "warmgate")
_MODULES = (
    *("aiohttp", "httptools", "orjson", "uvloop", "xxhash", "prometheus_client"),
    *("python_multipart", "huggingface_hub", "msgspec", "psutil", "yaml"),
)


def _probe() -> dict[str, object]:
    versions, broken, protocol = {"Python": platform.python_version()}, {}, 0
    for name, distribution in (("Ray", "ray"), ("warmgate", "warmgate")):
        try:
            versions[name] = importlib.metadata.version(distribution)
        except importlib.metadata.PackageNotFoundError:
            versions[name] = "missing"
    for module in (*_MODULES, "warmgate.engine.node.node_probe"):
        try:
            protocol = getattr(importlib.import_module(module), "ACTOR_PROTOCOL", 0)
        except Exception as error:
            broken[module.partition(".")[0]] = f"{type(error).__name__}: {error}"[:300]
    return {"versions": versions, "broken": broken, "protocol": protocol}


if __name__ == "__main__":
    print(json.dumps(_probe()))
