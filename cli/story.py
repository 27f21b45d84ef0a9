"""A request's record in a few plain sentences, with what would help."""

from collections.abc import Iterator
from typing import Any

Line = dict[str, Any]

_NOTICEABLE_SECONDS = 0.01
_WAITS = {
    "prefill": "the engines were busy with other prompts. More replicas would help, and so would "
    "a higher `priority` for its tenant",
    "warm_replica": "the replica that had its prefix was busy, and waiting was quicker than "
    "computing it again. With `host_cache`, another replica can pull the prefix",
    "room": "every replica was full. More replicas would help, and so would a higher "
    "`max_requests` if the KV caches have space",
    "start": "its model had no replica ready. With `replicas.min` of 1 or more, one stays ready",
}
_MISSES = {
    "new": "No earlier request of its conversation is known.",
    "system_changed": "Its system text, or an option of the chat template, differs from that of "
    "the conversation's last request. Move what changes, such as the time, to the last message.",
    "tools_changed": "Its tools differ from those of the conversation's last request. Send the "
    "same tools in the same order each time.",
    "messages_changed": "{} differs from the conversation's last request. Add to a conversation "
    "at its end, and leave the rest as it was.",
    "model_changed": "The conversation's last request went to another model, and each model has "
    "its own cache.",
    "evicted": "It only adds to the conversation's last request, but no cache had that any more. "
    "More replicas or a `host_cache` keep a prefix longer.",
    "elsewhere": "Its prefix was on another replica, which was too busy or could not be used. "
    "With `host_cache`, any replica can pull it.",
}
_ENDS = {
    "error": "failed it with an error",
    "refused": "refused it",
    "full": "said that it was full",
    "aborted": "was shutting down",
    "broken": "broke off",
    "left": "made no progress",
    "unsent": "could not be reached",
    "diverged": "could not go on with the same answer",
    "given_up": "still had it when it ended",
}
_HELP = {
    "insufficient_quota": "Its tenant had used up its `cost_per_month` or its `tokens_per_day`.",
    "rate_limit_exceeded": "Its tenant was at a limit for the minute, or at `concurrent_requests`.",
    "overloaded": "The model had more work than it could take. More replicas would help.",
    "unavailable": "`warmgate status` says why the model could not serve.",
    "broken": "`warmgate logs REPLICA --previous` shows what happened to the replica.",
    "engine_error": "`warmgate logs REPLICA` shows the engine's error.",
    "engine_refused": "The engine's answer to the client says what is wrong with the request.",
    "gateway_error": "The gateway's own log has the cause.",
}


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.0f} ms" if seconds < 1 else f"{seconds:.1f} s"


def story(line: Line) -> Iterator[str]:
    yield _outcome(line)
    if advice := _HELP.get(line["error_code"]) or _HELP.get(line["outcome"]):
        yield advice
    if line["fell_back_from"]:
        yield f"It fell back from {' and '.join(line['fell_back_from'])} to {line['model']}."
    if line["waited_for"] or line["queue_seconds"] >= _NOTICEABLE_SECONDS:
        why = _WAITS.get(line["waited_for"], "it was to be sent again after a failure")
        yield f"It waited {duration(line['queue_seconds'])} in the queue, because {why}."
    for call in line["calls"]:
        yield _call(call, line)
    yield from _cache(line)


def _outcome(line: Line) -> str:
    what = f" for {line['model_route'] or line['model']}" * bool(line["model"])
    who = f" from {line['tenant']}" * bool(line["tenant"])
    came = f"The request{what} came{who} at {line['started'][:19].replace('T', ' ')} UTC"
    after = f"after {duration(line['seconds'])}"
    if line["outcome"] == "ok":
        return f"{came}, and had its whole answer {after}."
    if line["outcome"] == "abandoned":
        return f"{came}, and its client left {after}."
    status = f" (status {line['status']})" * ((line["status"] or 0) >= 400)
    return f"{came}, and ended {after} in the error {line['error_code']}{status}."


def _call(call: Line, line: Line) -> str:
    replica, seconds, first = call["replica"], call["seconds"], call["first_token_seconds"]
    if call["end"] != "answered":
        return f"{replica} {_ENDS[call['end']]}, after {duration(seconds)}."
    if call["stage"] == "prefill":
        return f"{replica} prefilled it in {duration(seconds)}."
    tokens = f" with {line['completion_tokens']:,} tokens" * (line["completion_tokens"] > 1)
    began = f", and its first token took {duration(first)}" if first else ""
    return f"{replica} answered{tokens} in {duration(seconds)}{began}."


def _cache(line: Line) -> Iterator[str]:
    prompt, cached, miss = line["prompt_tokens"], line["cached_tokens"], line["cache_miss"]
    if miss:
        part = (
            "Its prompt"
            if miss["message"] is None
            else f"Its message {miss['message']}, counted from 0,"
        )
        why = _MISSES[miss["reason"]].format(part)
        yield f"About {line['cache_missed_tokens']:,} tokens missed the cache. {why}"
    elif prompt and cached:
        yield f"Of its prompt's {prompt:,} tokens, {cached:,} came from the cache."
