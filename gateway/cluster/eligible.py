"""Which replicas a request may use. Which of those it gets, and when, is the queue's to say."""

from ...routing.balance.replica import Replica
from ...routing.cache.prompt import Prompt
from ..upstream.endpoint import STANDS_OUT_AFTER
from .model import Model


def for_first_attempt(model: Model, prompt: Prompt, since: float) -> list[Replica]:
    if model.serving or model.is_expected:
        return _long_enough(model.serving, prompt) if model.is_mixed else model.serving
    # A model that stops for good still answers those who were already in its queue.
    return [replica for replica, draining in model.finishing.items() if since < draining]


def untried(
    groups: list[list[Replica]], prompt: Prompt, tried: tuple[Replica, ...], weights: str | None
) -> list[Replica]:
    """Of the first group that has any, the best: well, and unlike those that were tried."""
    variants, doomed = {one.variant for one in tried}, {one.group for one in tried if one.group}
    for group in groups:
        if able := [one for one in group if one not in tried and weights in (None, one.weights)]:
            ranks = {
                one: (
                    one.group in doomed,
                    one.errors > 0,
                    one.variant in variants,
                    one.refusals >= STANDS_OUT_AFTER,
                )
                for one in _long_enough(able, prompt)
            }
            best = min(ranks.values())
            return [one for one, rank in ranks.items() if rank == best]
    return []


def for_retry(
    model: Model,
    prompt: Prompt,
    tried: tuple[Replica, ...],
    full: tuple[Replica, ...],
    weights: str | None,
    was_held: bool,
) -> list[Replica]:
    groups = [model.serving, model.last_resort]
    if tried:
        # One that failed it earlier, and is in rotation now, has come back.
        lately = () if was_held else tried[-1:]
        able = untried(groups, prompt, tried, weights) or untried(groups, prompt, lately, weights)
    else:  # it was only told to come back later, which is no reason to be choosy
        able = _long_enough(
            [one for one in model.serving if weights in (None, one.weights)], prompt
        )
    # A replica's limit is lowered only the first time that it tells a request that it is full.
    has_insisted = full and full[-1] in full[:-1]
    return [one for one in able if not (has_insisted and one is full[-1])] or able


def _long_enough(replicas: list[Replica], prompt: Prompt) -> list[Replica]:
    """Tokens are estimated, so where none seems to take it, the longest get to say."""
    if not replicas:
        return replicas
    tokens = prompt.size / replicas[0].scale.bytes_per_token
    needed = min(tokens, max(replica.longest_prompt for replica in replicas))
    return [replica for replica in replicas if replica.longest_prompt >= needed]
