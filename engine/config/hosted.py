"""Models with a `url`, which run on a server that is not ours."""

from collections.abc import Iterator

from msgspec.structs import fields
from yarl import URL

from ...routing.protocol.table import HostedModel
from .spec import ModelSpec
from .typed_yaml import Where

_ITS_KEYS = ("name", "url", "source", "key", "aliases", "max_requests")


def as_hosted(model: ModelSpec) -> HostedModel:
    url, key = (model.url or "").strip(), (model.key or "").strip()
    return HostedModel(model.name, url, model.source, key, model.aliases, model.max_requests)


def hosted_problems(model: ModelSpec) -> Iterator[tuple[Where, str]]:
    """No message repeats the URL or the key."""
    if model.url is None:
        if model.key is not None:
            yield ("key",), "this is for a model with a `url`. Put a hub's token in `env`."
        return
    usual = ModelSpec(model.source)
    for name in (one.name for one in fields(model) if one.name not in _ITS_KEYS):
        if not name.startswith("_") and getattr(model, name) != getattr(usual, name):
            yield (name,), f"a model with a `url` takes only {', '.join(_ITS_KEYS)}."
    try:
        url = URL(model.url.strip())
        is_valid = url.scheme in ("http", "https") and url.host and url.port
    except ValueError:
        is_valid = False
    if not is_valid:
        yield ("url",), "write a base URL, like https://api.example.com/v1."
    elif url.user or url.password or url.query_string or url.fragment:
        yield ("url",), "a URL cannot hold a password or a query. Write `key: ${NAME}`."
    elif url.path.rstrip("/").endswith(("/completions", "/messages", "/responses", "/embeddings")):
        yield ("url",), "write the base URL, which usually ends in /v1."
    if model.key is not None and not ((key := model.key.strip()).isascii() and key.isprintable()):
        yield ("key",), "a key is one line of plain characters. Copy it again."
