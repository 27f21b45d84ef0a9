"""The command line of every subcommand."""

import argparse
from collections.abc import Callable
from datetime import date
from pathlib import Path
from typing import Any

from .vllm_flags import mistyped, sort_words

Parser = argparse.ArgumentParser


def _whole(least: int, most: int) -> Callable[[str], int]:
    def convert(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"give a whole number from {least} to {most}")
        return int(text)

    return convert


def _positive(text: str) -> float:
    try:
        if 0 < float(text) < float("inf"):
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError("give a number above 0")


def _day(text: str) -> date:
    try:
        return date.fromisoformat(text)
    except ValueError:
        raise argparse.ArgumentTypeError("give a day as YYYY-MM-DD") from None


class _Version(argparse.Action):
    def __call__(self, parser: Parser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print(f"warmgate {version('warmgate')}")
        parser.exit()


def parse(words: list[str]) -> argparse.Namespace:
    parser = Parser(
        prog="warmgate",
        description="Serve open models behind one OpenAI-compatible URL, on your own machines.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="show the version and exit")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, add_arguments, summary in (
        ("serve", _serve, "start models, and a gateway on every node"),
        ("proxy", _proxy, "run a gateway in front of servers that already run"),
        ("gateway", _gateway, "run a gateway that follows a controller, as a sidecar"),
        ("check", _check, "find the mistakes in a file, with no cluster and no secrets"),
        ("plan", _plan, "show what would run where and what would restart, or why not"),
        ("status", _status, "show nodes, models and replicas, with their load"),
        ("usage", _usage, "show the tokens used and their cost"),
        ("why", _why, "tell why a recent request was slow, failed or missed the cache"),
        ("logs", _logs, "show an engine's output"),
        ("restart", _restart, "let a replica finish its requests, and start it again"),
        ("drain", _drain, "move every replica off a node, and keep it empty"),
        ("doctor", _doctor, "check every node, and say what to mend"),
        ("down", _down, "stop all replicas and gateways"),
        ("key", _key, "make a tenant's API key, and its line for the file"),
        ("batch", _batch, "run a file of requests in OpenAI's Batch format, at low priority"),
        ("bench", _bench, "replay a workload against OpenAI-compatible URLs"),
        ("install-vllm", _install, "install the right vLLM for this machine"),
    ):
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(module=name.replace("-", "_"))
        add_arguments(command)
    engine_flags: list[str] = []
    if words[:1] in (["serve"], ["plan"]):
        own, engine_flags = _split(words[1:], commands.choices[words[0]], commands.choices["plan"])
        words = [words[0], *own]
    args, unknown = parser.parse_known_args(words)
    if unknown:
        commands.choices[args.command].error(f"unrecognized arguments: {' '.join(unknown)}")
    args.engine_flags = engine_flags
    return args


def _split(words: list[str], command: Parser, plan: Parser) -> tuple[list[str], list[str]]:
    """Our words, and vLLM's. `plan` has every flag of `serve`."""
    ours = {flag: action.nargs != 0 for flag, action in plan._option_string_actions.items()}
    own, engine_flags, bare = sort_words(words, ours)
    if typo := mistyped(words[: words.index("--")] if "--" in words else words, ours):
        command.error(f"unrecognized arguments: {typo[0]}. Did you mean {typo[1]}?")
    if bare[:2] == ["vllm", "serve"]:
        command.error(f"leave out `vllm serve`, and write `{command.prog}` in its place.")
    if len(bare) > 1:
        command.error(
            f"{bare[1]} is not a flag, and the model is {bare[0]}. Put JSON in quotes, and turn "
            "a switch off as --no-NAME."
        )
    return [*bare, *own], engine_flags


def _listening(parser: Parser) -> None:
    parser.add_argument("--host", help="the address to listen on (default: 127.0.0.1)")
    parser.add_argument("--port", type=_whole(0, 65535), help="(default: 8000)")
    parser.add_argument(
        "--no-auth", action="store_true", help="listen beyond loopback without API keys"
    )


def _file(parser: Parser, summary: str) -> None:
    parser.add_argument("-c", "--config", type=Path, metavar="FILE", help=summary)


def _controller(parser: Any) -> None:
    parser.add_argument("--controller", metavar="URL", help="(default: http://127.0.0.1:8001)")


def _ray_address(parser: Any, summary: str) -> None:
    parser.add_argument("--ray-address", metavar="ADDR", help=f"{summary}: HOST:PORT, or auto")


def _json(parser: Any) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def _serve(parser: Parser) -> None:
    _line(parser)
    _ray_address(parser, "use a Ray cluster that already runs")


def _line(parser: Parser) -> None:
    parser.usage = "%(prog)s (MODEL [VLLM_FLAGS...] | -c FILE) [options]"
    parser.epilog = "Every other flag is one of `vllm serve`."
    parser.add_argument("model", nargs="?", metavar="MODEL", help="a hub name or a folder")
    _file(parser, "the models to serve, or a --config file of vLLM's")
    parser.add_argument("--replicas", type=_whole(1, 10_000), metavar="N", help="(default: 1)")
    parser.add_argument(
        "--engine", type=str.lower, choices=["vllm", "sim"], help="sim needs no model and no vLLM"
    )
    _listening(parser)
    parser.add_argument(
        "--control-port",
        type=_whole(1, 65535),
        metavar="PORT",
        help="for status, logs and gateways (default: 8001)",
    )
    parser.add_argument("--no-gateways", action="store_true", help="leave gateways to sidecars")


def _proxy(parser: Parser) -> None:
    many: dict[str, Any] = {"action": "append", "metavar": "URL,URL"}
    parser.add_argument("--upstream", default=[], help="the servers", **many)
    parser.add_argument(
        "--peer", default=[], help="all gateways; this one may be among them", **many
    )
    _listening(parser)
    parser.add_argument(
        "--policy", help="prefix, power-of-two, round-robin or package.module:Class"
    )
    parser.add_argument(
        "--max-requests",
        type=_whole(1, 10**9),
        metavar="N",
        help="in flight per upstream, over all gateways (default: 256)",
    )
    parser.add_argument(
        "--cache-port",
        type=lambda text: [_whole(1, 65535)(port.strip()) for port in text.split(",")],
        action="extend",
        default=[],
        metavar="PORT,PORT",
        help="at which the upstreams pull each other's caches: one for all, or one for each",
    )
    _file(parser, "a file with the sections of `serve`, whose models have a `url`")


def _gateway(parser: Parser) -> None:
    parser.add_argument("--controller", metavar="URL", required=True, help="serve's control port")
    _listening(parser)
    parser.add_argument(
        "--tenants-only", action="store_true", help="the only API keys are those of the tenants"
    )


def _plan(parser: Parser) -> None:
    _line(parser)
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--cluster", type=Path, metavar="FILE", help="a described cluster")
    _ray_address(where, "a live cluster")
    where.add_argument("--controller", metavar="URL", help="the cluster of a running `serve`")
    output = parser.add_mutually_exclusive_group()
    _json(output)
    output.add_argument("--print-file", action="store_true", help="print the file for this line")


def _status(parser: Parser) -> None:
    parser.add_argument("--watch", action="store_true", help="keep it up to date, until Ctrl-C")
    _controller(parser)
    _json(parser)


def _usage(parser: Parser) -> None:
    _file(parser, "the file that names the store (default: SQLite in the state folder)")
    span = parser.add_mutually_exclusive_group()
    span.add_argument("--since", type=_day, metavar="DAY", help="the first, as YYYY-MM-DD in UTC")
    span.add_argument("--month", metavar="MONTH", help="only this one, as YYYY-MM")
    parser.add_argument("--by", metavar="NAME,NAME", help="some of tenant, key, model and day")
    output = parser.add_mutually_exclusive_group()
    _json(output)
    output.add_argument("--csv", action="store_true", help="print CSV")


def _check(parser: Parser) -> None:
    parser.add_argument("-c", "--config", type=Path, metavar="FILE", required=True)


def _url(parser: Parser) -> None:
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="(default: %(default)s)")


def _why(parser: Parser) -> None:
    parser.epilog = "Its key is the first of WARMGATE_API_KEYS."
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("id", nargs="?", metavar="REQUEST_ID", help="from the header x-request-id")
    which.add_argument("--slowest", action="store_true", help="list the slowest recent requests")
    _url(parser)
    _json(parser)


def _logs(parser: Parser) -> None:
    parser.add_argument("replica", metavar="REPLICA", help="an id from `warmgate status`")
    parser.add_argument("--rank", type=_whole(0, 1024), default=0, help="which of its parts")
    parser.add_argument("--previous", action="store_true", help="the run before its last restart")
    parser.add_argument("--lines", type=_whole(1, 10**6), default=200, metavar="N")
    _controller(parser)


def _restart(parser: Parser) -> None:
    parser.add_argument("replica", metavar="REPLICA", help="an id from `warmgate status`")
    _controller(parser)


def _drain(parser: Parser) -> None:
    parser.add_argument("node", metavar="NODE", help="a name from `warmgate status`, or an address")
    how = parser.add_mutually_exclusive_group()
    how.add_argument("--undo", action="store_true", help="let it take replicas again")
    how.add_argument(
        "--leaving",
        action="store_true",
        help="it is about to go: wait for no replacement, and end the drain with its raylet",
    )
    _controller(parser)


def _doctor(parser: Parser) -> None:
    _file(parser, "also check these models")
    _ray_address(parser, "the cluster to check, if not this machine alone")
    _json(parser)


def _down(parser: Parser) -> None:
    way = parser.add_mutually_exclusive_group()
    _controller(way)
    _ray_address(way, "without a controller")


def _key(parser: Parser) -> None:
    parser.epilog = "Give the first line to the client, and put the second under its tenant."
    parser.add_argument("--name", help="for the log and for usage (default: one with the date)")
    parser.add_argument("--expires", type=_day, metavar="DAY", help="its last, as YYYY-MM-DD")


def _batch(parser: Parser) -> None:
    parser.epilog = "Its key is the first of WARMGATE_API_KEYS. If it stops, run it again to go on."
    parser.add_argument("input", type=Path, metavar="IN", help="one request on each line")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="OUT", help="one answer on each line"
    )
    _url(parser)
    parser.add_argument(
        "--patience",
        type=_positive,
        default=600.0,
        metavar="SECONDS",
        help="how long to wait for a gateway or a model that is away (default: 600)",
    )
    parser.add_argument("--retry-failed", action="store_true", help="send failed requests again")


def _bench(parser: Parser) -> None:
    parser.add_argument(
        "--url", required=True, action="append", metavar="URL,URL", help="each request picks one"
    )
    parser.add_argument("--model", help="(default: the first that the server lists)")
    parser.add_argument(
        "--trace", type=Path, metavar="FILE", help="in Mooncake's JSON Lines format"
    )
    parser.add_argument("--requests", type=_whole(1, 10**8), metavar="N", help="of the trace")
    parser.add_argument(
        "--speed", type=_positive, default=1.0, help="times the workload's own rate"
    )
    chats = parser.add_argument_group("generated chats, without --trace")
    for flag, default, summary in (
        ("--chats", 32, "conversations"),
        ("--turns", 4, "in each"),
        ("--system-tokens", 500, "of the system prompt that all share"),
        ("--turn-tokens", 300, "of each question"),
        ("--reply-tokens", 32, "at most, in each answer"),
        ("--concurrency", 8, "conversations under way at once"),
    ):
        kind = _whole(0 if flag == "--system-tokens" else 1, 10**7)
        summary = f"{summary} (default: {default})"
        chats.add_argument(flag, type=kind, default=default, metavar="N", help=summary)
    search = parser.add_argument_group("the highest rate that meets a target")
    search.add_argument("--find-rate", action="store_true", help="search for it")
    for flag, summary in (
        ("--ttft-p95", "the target for the time to the first token"),
        ("--itl-p95", "a target for the time between tokens"),
        ("--step-seconds", "for each rate (default: 20 times --ttft-p95, and at least 30)"),
    ):
        search.add_argument(flag, type=_positive, metavar="SECONDS", help=summary)
    parser.add_argument("--seed", type=int, help="repeats a run's text (default: new text)")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="write a .png, .svg or .pdf")
    _json(parser)


def _install(parser: Parser) -> None:
    parser.add_argument(
        "--device",
        choices=["cpu", "gpu"],
        help="(default: the last choice; else gpu where nvidia-smi finds one)",
    )
