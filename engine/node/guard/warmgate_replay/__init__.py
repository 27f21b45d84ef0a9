"""Lets one vLLM carry on another's stream, whatever its parsers and its API make of the tokens.

A stream carries notes of its token ids, which the gateway keeps and takes out. Given those notes
and the same request, another engine computes the ids as part of the prompt. To its own parsers it
hands them as if it had just generated them, so the whole stream is written again, and goes on.

This runs in vLLM's environment, on versions that it has never seen. So it replays only what a trial
at the start has proven, and a fault of its own may fail no request but one that is being replayed.
docs/contributing.md lists the names of vLLM that it uses.
"""
