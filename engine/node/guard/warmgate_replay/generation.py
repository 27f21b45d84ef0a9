"""Outputs of vLLM's engine that read as one answer: the earlier steps, and then new ones."""

import asyncio
import copy
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing
from types import SimpleNamespace
from typing import Any

from . import grammar
from .notes import Step

Outputs = AsyncGenerator[Any, None]  # of vLLM's RequestOutput
_LOOK_BACK = ("thinking_token_budget", "repetition_detection", "trace_decode_token_ids")


def can_replay(prompt: Any, params: Any) -> bool:
    """Not where the answer holds more than ids can tell, or a rule looks back across the break."""
    return (
        isinstance(prompt, dict)
        and prompt.get("type") in ("token", "multimodal")
        and params.output_kind.name == "DELTA"
        and params.n == 1
        and params.logprobs is None
        and params.prompt_logprobs is None
        and not params.bad_words
        # These count the answer's own tokens, and a seed's numbers begin anew with each request.
        and not (params.presence_penalty or params.frequency_penalty)
        and (params.seed is None or not params.temperature)
        and all(getattr(params, name, None) is None for name in _LOOK_BACK)
        # A pull changes only where the prompt comes from.
        and set((params.extra_args or {}).get("kv_transfer_params") or ()) <= {"remote_kv_source"}
    )


def step_of(output: Any, is_first: bool) -> Step:
    [choice] = output.outputs
    cached = (output.num_cached_tokens, output.num_cache_creation_tokens) if is_first else None
    return Step(list(choice.token_ids), cached, choice.finish_reason, choice.stop_reason)


class _Answer:
    """Makes text of the steps, and looks for a `stop` in it.

    The engine's own detokenizer would begin at the break. It would miss a `stop` across it, and
    give out the whole prompt if the break is inside a character.
    """

    def __init__(self, engine: Any, prompt: Any, params: Any, first: Step) -> None:
        from vllm.v1.engine.detokenizer import IncrementalDetokenizer

        self._prompt = prompt
        self._cached, self._cache_writes = first.cached or (None, None)
        request = SimpleNamespace(
            request_id="replay",
            prompt_token_ids=prompt["prompt_token_ids"],
            prompt_embeds=None,
            sampling_params=params,
        )
        tokenizer = engine.renderer.tokenizer
        self._detokenizer = IncrementalDetokenizer.from_new_request(tokenizer, request)

    def output(self, step: Step, latest: Any) -> Any:
        from vllm.outputs import CompletionOutput, RequestOutput

        finish_reason, stop_reason = step.finish_reason, step.stop_reason
        ends_in_stop_token = finish_reason == "stop" and not isinstance(stop_reason, str)
        if stop := self._detokenizer.update(step.ids, ends_in_stop_token):
            finish_reason, stop_reason = "stop", stop
        choice = CompletionOutput(
            index=0,
            text=self._detokenizer.get_next_output_text(bool(finish_reason), True),
            token_ids=step.ids,
            cumulative_logprob=None,
            logprobs=None,
            finish_reason=finish_reason,
            stop_reason=stop_reason,
        )
        return RequestOutput(
            request_id=latest.request_id,
            prompt=self._prompt.get("prompt"),
            prompt_token_ids=self._prompt["prompt_token_ids"],
            prompt_logprobs=None,
            outputs=[choice],
            finished=bool(finish_reason),
            metrics=latest.metrics,
            num_cached_tokens=self._cached,
            num_cache_creation_tokens=self._cache_writes,
        )


async def carry_on(
    engine: Any, run: Callable[[Any, Any], Outputs], prompt: Any, params: Any, earlier: list[Step]
) -> Outputs:
    answer = _Answer(engine, prompt, params, earlier[0])
    async with aclosing(run(*_request_for_the_rest(prompt, params, earlier))) as outputs:
        # The earlier steps wait for the first new one, so the engine works while they are parsed.
        async for latest in outputs:
            for step in (*earlier, *_single_steps(step_of(latest, is_first=False))):
                yield (output := answer.output(step, latest))
                if output.finished:
                    return
                await asyncio.sleep(0)  # other streams go on meanwhile
            earlier = []


def _request_for_the_rest(prompt: Any, params: Any, earlier: list[Step]) -> tuple[Any, Any]:
    rest = copy.copy(params)
    rest.detokenize, rest.stop = False, []
    if earlier[-1].finish_reason:
        # Nothing is left to generate, but vLLM and the gateway count on the prompt being cached.
        rest.max_tokens, rest.min_tokens = 1, 0
        return prompt, rest
    ids = [id for step in earlier for id in step.ids]
    rest.max_tokens = params.max_tokens - len(ids)
    if rest.max_tokens < 1:  # the engine's core would stop reading requests for good
        raise ValueError("The notes to replay are longer than this answer may be.")
    rest.min_tokens = max(0, params.min_tokens - len(ids))
    rest.extra_args = {**(params.extra_args or {}), grammar.REPLAYED: {"tokens": len(ids)}}
    return {**prompt, "prompt_token_ids": [*prompt["prompt_token_ids"], *ids]}, rest


def _single_steps(step: Step) -> Iterator[Step]:
    """Tokens pile up while the earlier ones are parsed, and some parsers go wrong on many."""
    yield from (Step([id]) for id in step.ids[:-1])
    yield step._replace(ids=step.ids[-1:])
