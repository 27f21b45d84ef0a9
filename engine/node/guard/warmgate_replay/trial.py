"""Proves at an engine's start that replay works on it, by replaying two short answers."""

import asyncio
import copy
import secrets
from collections.abc import Callable
from typing import Any, NamedTuple

from . import generation, grammar, notes

_SECONDS = 300  # A first request may have to compile kernels.


class Problems(NamedTuple):
    """Why streams of each kind cannot be replayed. An empty text means that they can."""

    streams: str
    structured: str = ""

    @property
    def warning(self) -> str:
        if self.streams:
            return f"cannot replay streams on this vLLM: {self.streams}"
        what = "structured output and forced tool calls"
        return self.structured and f"cannot replay {what} on this vLLM: {self.structured}"


async def find_problems(engine: Any) -> Problems:
    if problem := await _failure_of(_try_text, engine):
        return Problems(problem)
    return Problems("", grammar.problem or await _failure_of(_try_grammar, engine))


async def _failure_of(trial: Callable[[Any], Any], engine: Any) -> str:
    try:
        await asyncio.wait_for(trial(engine), _SECONDS)
    except Exception as error:
        return repr(error)[:300]
    return ""


async def _try_text(engine: Any) -> None:
    (ids, text), (ids_again, text_again) = await _twice(engine, max_tokens=3, ignore_eos=True)
    # On a GPU, the later tokens may differ from run to run.
    if len(ids_again) != 3 or ids_again[0] != ids[0] or (ids_again == ids and text_again != text):
        raise ValueError(f"{ids}, {text!r} came again as {ids_again}, {text_again!r}")


async def _try_grammar(engine: Any) -> None:
    from vllm.sampling_params import StructuredOutputsParams

    only = StructuredOutputsParams(regex=grammar.TRIAL_REGEX)
    for _, text in await _twice(engine, max_tokens=8, structured_outputs=only):
        if text.strip() != grammar.TRIAL_REGEX:
            raise ValueError(f"a grammar for {grammar.TRIAL_REGEX!r} gave {text!r}")


async def _twice(engine: Any, **sampling: Any) -> list[tuple[list[int], str]]:
    """The ids and the text of an answer, and of its replay from the first token on."""
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    prompt = {"type": "token", "prompt_token_ids": list(engine.renderer.tokenizer.encode("One"))}
    params = SamplingParams(temperature=0, output_kind=RequestOutputKind.DELTA, **sampling)
    if not generation.can_replay(prompt, params):
        raise ValueError("a plain request is not recognised")

    def run(prompt: Any, params: Any) -> generation.Outputs:
        id = f"warmgate-trial-{secrets.token_hex(8)}"
        outputs: generation.Outputs = engine.generate(
            dict(prompt), copy.deepcopy(params), id, reasoning_ended=True
        )
        return outputs

    first = [output async for output in run(prompt, params)]
    step = generation.step_of(first[0], is_first=True)
    noted = notes.write(notes.Step(step.ids[:1], step.cached))
    earlier = notes.read(noted, engine.model_config.get_vocab_size())
    again = [output async for output in generation.carry_on(engine, run, prompt, params, earlier)]
    answers = [[output.outputs[0] for output in outputs] for outputs in (first, again)]
    return [
        ([id for one in answer for id in one.token_ids], "".join(one.text for one in answer))
        for answer in answers
    ]
