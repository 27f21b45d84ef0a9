"""The built-in policies, and finding one by its name."""

import difflib
import importlib
import random
from collections.abc import Callable, Sequence

from .policy import Candidate, Policy, Request
from .prefix_policy import PrefixPolicy


class PolicyError(ValueError):
    pass


class PowerOfTwo:
    def __init__(self) -> None:
        self._random = random.Random()

    def choose(self, request: Request, candidates: Sequence[Candidate]) -> Candidate:
        pair = self._random.sample(candidates, min(2, len(candidates)))
        return min(pair, key=lambda candidate: candidate.requests)


class RoundRobin:
    def __init__(self) -> None:
        self._turn = -1

    def choose(self, request: Request, candidates: Sequence[Candidate]) -> Candidate:
        self._turn += 1
        return candidates[self._turn % len(candidates)]


BUILT_IN: dict[str, Callable[[], Policy]] = {
    "prefix": PrefixPolicy,
    "power-of-two": PowerOfTwo,
    "round-robin": RoundRobin,
}


def load_policy(name: str) -> Policy:
    if name.lower() in BUILT_IN:
        return BUILT_IN[name.lower()]()
    module, _, attribute = name.partition(":")
    if not attribute:
        near = difflib.get_close_matches(name, BUILT_IN, 1)
        hint = f" Did you mean {near[0]}?" if near else ""
        raise PolicyError(
            f"there is no policy {name!r}.{hint} Use {', '.join(BUILT_IN)} or package.module:Class."
        )
    try:
        policy: Policy = getattr(importlib.import_module(module), attribute)()
    except Exception as error:
        raise PolicyError(
            f"the policy {name} cannot be loaded ({type(error).__name__}: {error}). "
            "Its module must be installed or on PYTHONPATH, and the class must take no arguments."
        ) from error
    if not callable(getattr(policy, "choose", None)):
        raise PolicyError(f"the policy {name} needs a method choose(request, candidates).")
    return policy
