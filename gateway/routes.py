"""The allow-list: the only routes that are ever forwarded to an engine."""

from typing import NamedTuple

from .dialects.chat import CHAT, Chat, CohereEmbed, Pooling
from .dialects.messages import Messages
from .dialects.responses import Responses


class Route(NamedTuple):
    path: str
    dialect: Chat = CHAT
    upload: bool = False  # the body is a form, not JSON
    computes: bool = True  # False: the engine only tokenizes, and caches nothing
    takes_salt: bool = True  # False: vLLM ignores `cache_salt`


FORWARDED = {
    route.path: route
    for route in [
        Route("/v1/chat/completions"),
        Route("/v1/chat/completions/batch"),
        Route("/v1/completions"),
        Route("/v1/responses", Responses()),
        Route("/v1/messages", Messages()),
        Route("/v1/messages/count_tokens", Messages(), computes=False),
        Route("/v1/embeddings", Pooling()),
        Route("/v2/embed", CohereEmbed(), takes_salt=False),
        Route("/pooling", Pooling()),
        Route("/classify", Pooling()),
        Route("/score", Pooling()),
        Route("/v1/score", Pooling()),
        Route("/generative_scoring"),
        Route("/rerank", Pooling()),
        Route("/v1/rerank", Pooling()),
        Route("/v2/rerank", Pooling()),
        Route("/v1/audio/transcriptions", upload=True, takes_salt=False),
        Route("/v1/audio/translations", upload=True, takes_salt=False),
        Route("/tokenize", computes=False),
        Route("/detokenize", computes=False),
    ]
}


def dialect_of(path: str) -> Chat:
    """For errors, also on a route or with a method that is not forwarded."""
    is_anthropics = path.startswith("/v1/messages/")
    route = FORWARDED.get("/v1/messages" if is_anthropics else path)
    return route.dialect if route else CHAT
