"""Reads the input, takes up the output where it ends, sends the rest, and reports."""

import argparse
import contextlib
import io
import os
import sqlite3
from pathlib import Path

import uvloop

from ..bench.connect import allow_many_connections, headers
from ..failure import BadUsage, Failure
from ..listening import urls
from ..tables import say
from .client import Client
from .lines import read_lines
from .output import Output
from .progress import Progress, tell
from .records import Error
from .sender import Sender
from .worklist import Worklist

_MOST_UNDER_WAY = 1024
_GO_ON = "Run the same command again to go on."


def run(args: argparse.Namespace) -> int:
    bases = urls([args.url], "--url")
    if len(bases) != 1:
        raise BadUsage("--url needs one URL. Any gateway reaches all replicas.")
    headers()  # A key that cannot be sent is reported before a long input is read.
    try:
        with (
            _open_input(args.input, args.output) as file,
            contextlib.closing(Output(args.output)) as output,
            contextlib.closing(Worklist()) as worklist,
        ):
            _read(file, args.input, worklist)
            output.resume(worklist, args.retry_failed)
            return _work(args, str(bases[0]).rstrip("/"), worklist, output)
    except sqlite3.Error as error:
        raise Failure(
            f"The working copy of {args.input} cannot be kept: {error}. "
            "Set TMPDIR to a folder with room for it."
        ) from None


def _open_input(path: Path, output: Path) -> io.BufferedReader:
    with contextlib.suppress(OSError):
        if os.path.samefile(path, output):
            raise BadUsage(f"{output} is the input. Give -o another file.")
    try:
        return open(path, "rb")
    except OSError as error:
        raise BadUsage(f"{path}: cannot be read: {error.strerror}.") from None


def _read(file: io.BufferedReader, path: Path, worklist: Worklist) -> None:
    if os.fstat(file.fileno()).st_size > 10 * 2**20:
        tell(f"Reading {path}.")
    try:
        worklist.add(read_lines(file))
    except OSError as error:
        raise BadUsage(f"{path}: cannot be read: {error.strerror}.") from None
    if not worklist.requests:
        first = next(worklist.bad_lines(), None)
        example = f" Line {first[0].number}: {first[0].problem}" if first else ""
        raise BadUsage(f"{path}: it holds no request.{example}")


def _work(args: argparse.Namespace, base: str, worklist: Worklist, output: Output) -> int:
    if done := output.succeeded + output.failed:
        tell(f"{output.path} already has {done:,} of {worklist.ids:,} answers.")
    for line, is_open in worklist.bad_lines():
        tell(f"{args.input}:{line.number}: {line.problem}")
        if is_open and line.custom_id is not None:
            error = Error("invalid_line", f"Line {line.number}: {line.problem}")
            output.write(line.custom_id, line.digest, error)
    try:
        why_left = uvloop.run(_send(args, base, worklist, output))
    finally:
        say(_summary(worklist, output))
    if why_left:
        raise Failure(f"{why_left} {_GO_ON}")
    return 1 if output.failed or worklist.without_id else 0


async def _send(args: argparse.Namespace, base: str, worklist: Worklist, output: Output) -> str:
    most = min(_MOST_UNDER_WAY, allow_many_connections())
    progress = Progress(args.input, output, worklist.ids)
    async with contextlib.aclosing(Client(base)) as client:
        with contextlib.nullcontext() if progress.bar.disable else progress.bar:
            sender = Sender(client, output, progress, most, args.patience)
            return await sender.send(worklist.open_requests())


def _summary(worklist: Worklist, output: Output) -> str:
    left = worklist.ids - output.succeeded - output.failed
    return (
        f"{output.path}: {output.succeeded:,} succeeded, {output.failed:,} failed"
        + f", {left:,} left" * bool(left)
        + f", {worklist.without_id:,} skipped as unreadable or without a custom_id of their own"
        * bool(worklist.without_id)
        + "."
    )
