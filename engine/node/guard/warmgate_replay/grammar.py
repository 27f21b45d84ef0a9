"""A plugin of vLLM's that moves a request's grammar past the replayed tokens.

To the engine's core those are part of the prompt, so a JSON schema would begin again at `{`. This
runs in the threads that compile grammars, where an exception fails that request alone.
"""

import contextlib
import copy
import importlib.metadata
import time
from concurrent.futures import Future
from typing import Any

# In `extra_args`, a mapping whose `tokens` say how many ids at the prompt's end are the answer's.
# A client cannot forge it, because `vllm_xargs` takes no mapping as a value.
REPLAYED = "warmgate_replayed"
# The trial's grammar. One that has not been moved past the first token would write that again.
TRIAL_REGEX = "a1b2"
_WITH_ONE_BACKEND = ("0.32.", "0.33.", "0.34.")

# All processes of an engine load the same plugins, so the API server's result is the core's too.
problem = "its plugin is not loaded. If VLLM_PLUGINS is set, add warmgate_replay to it"
_has_had_a_client = False


def install() -> None:
    global problem
    if not problem:
        return
    try:
        from vllm.v1.structured_output import StructuredOutputManager

        _check_that_failures_are_kept()
        start_compiling = StructuredOutputManager.grammar_init

        def grammar_init(*arguments: Any, **options: Any) -> Any:
            _forget_the_trial(arguments)
            result = start_compiling(*arguments, **options)
            if count := _replayed_tokens(arguments):
                manager, request = arguments[:2]
                compiling = copy.copy(request.structured_output_request)
                advanced = manager.executor.submit(_advance, manager, request, compiling, count)
                request.structured_output_request.grammar = advanced
            return result

        StructuredOutputManager.grammar_init = grammar_init
        problem = ""
    except Exception as error:
        problem = repr(error)


def _forget_the_trial(arguments: tuple[Any, ...]) -> None:
    """Before 0.35, the first grammar picks the backend for all. That must stay a client's pick."""
    global _has_had_a_client
    with contextlib.suppress(Exception):
        manager, request = arguments[:2]
        if (
            not _has_had_a_client
            and request.sampling_params.structured_outputs.regex != TRIAL_REGEX
        ):
            _has_had_a_client = True
            if importlib.metadata.version("vllm").startswith(_WITH_ONE_BACKEND):
                manager.backend = None


def _replayed_tokens(arguments: tuple[Any, ...]) -> int:
    try:
        return int(arguments[1].sampling_params.extra_args[REPLAYED]["tokens"])
    except Exception:
        return 0


def _advance(manager: Any, request: Any, state: Any, count: int) -> Any:
    """Goes token by token through vLLM's own method, which knows where reasoning ends."""
    while (grammar := state.grammar) is None:  # It was submitted first, so it is under way.
        time.sleep(0.002)
    if isinstance(grammar, Exception):
        raise grammar
    ids = list(request.prompt_token_ids)
    earlier = type(request)(
        request_id=request.request_id,
        prompt_token_ids=ids[:-count],
        sampling_params=request.sampling_params,
        pooling_params=None,
    )
    earlier.structured_output_request = state
    for id in ids[-count:]:
        earlier.append_output_token_ids(id)
        if not manager.accept_tokens(earlier, [id]):
            raise ValueError("The replayed tokens do not fit the grammar.")
    request.structured_output_request.reasoner = state.reasoner
    request.structured_output_request.reasoning_ended = state.reasoning_ended
    return grammar


def _check_that_failures_are_kept() -> None:
    """Older versions raise a grammar's error in the scheduler, which ends the engine."""
    from vllm.v1.structured_output.request import StructuredOutputRequest

    failed: Future[None] = Future()
    failed.set_exception(error := ValueError())
    state = StructuredOutputRequest(params=None)
    state.grammar = failed
    if state.grammar is not error:
        raise ValueError("a grammar that fails is not kept to its request")
