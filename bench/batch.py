"""Peak memory of `warmgate batch`, as the input gets more lines and larger bodies.

    python -m bench.batch
    python -m bench.batch --lines 2000 --prompt-bytes 200 100000

The server answers at once, so the figures are the command's own. It takes a few minutes.
"""

import argparse
import asyncio
import itertools
import sys
import tempfile
import time
from pathlib import Path

import httptools
import orjson
import uvloop

from .instant import WHOLE
from .rig import CHAT, MODEL, url

_ANSWER = b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%b" % (len(WHOLE), WHOLE)
# A child's ru_maxrss starts at its parent's size, so the child reports its own high-water mark.
_COMMAND = """
import atexit
from warmgate.cli.main import main
atexit.register(lambda: print(open("/proc/self/status").read()))
main()
"""


class _Instant(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._write = transport.write  # type: ignore[attr-defined]
        self._parser = httptools.HttpRequestParser(self)

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def on_message_complete(self) -> None:
        self._write(_ANSWER)


def _write_input(path: Path, lines: int, prompt_bytes: int) -> None:
    with path.open("wb") as file:
        for number in range(lines):
            messages = [
                {"role": "system", "content": f"Task {number % 100}.".ljust(prompt_bytes, "x")},
                {"role": "user", "content": f"Question {number}."},
            ]
            line = {"custom_id": f"request-{number}", "method": "POST", "url": CHAT}
            file.write(orjson.dumps(line | {"body": {"model": MODEL, "messages": messages}}))
            file.write(b"\n")


async def _run(source: Path, output: Path, base: str) -> tuple[float, float]:
    """Its peak resident MiB, and its seconds."""
    words = "batch", str(source), "-o", str(output), "--url", base
    start, pipe = time.monotonic(), asyncio.subprocess.PIPE
    child = await asyncio.create_subprocess_exec(
        sys.executable, "-c", _COMMAND, *words, stdout=pipe, stderr=pipe
    )
    said, complaints = await child.communicate()
    if child.returncode:
        raise SystemExit(complaints.decode())
    return int(said.split(b"VmHWM:")[1].split()[0]) / 1024, time.monotonic() - start


async def _measure(cases: list[tuple[int, int]]) -> None:
    server = await asyncio.get_running_loop().create_server(_Instant, "127.0.0.1", 0, backlog=2048)
    base, first = url(server.sockets[0].getsockname()[1]), None
    print("| lines | input, MiB | peak, MiB | ratio | seconds |")
    print("|---|---|---|---|---|")
    for lines, prompt_bytes in cases:
        with tempfile.TemporaryDirectory() as folder:
            source, output = Path(folder, "in.jsonl"), Path(folder, "out.jsonl")
            _write_input(source, lines, prompt_bytes)
            peak, seconds = await _run(source, output, base)
            with output.open("rb") as file:
                ids = [orjson.loads(line)["custom_id"] for line in file]
            if not len(ids) == len(set(ids)) == lines:
                raise SystemExit(f"{lines} requests gave {len(ids)} lines for {len(set(ids))} ids.")
            first = first or peak
            print(
                f"| {lines:,} | {source.stat().st_size / 2**20:,.0f} | {peak:.1f} "
                f"| {peak / first:.2f} | {seconds:.0f} |",
                flush=True,
            )
    server.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lines", type=int, nargs="+", default=[50_000, 500_000])
    parser.add_argument("--prompt-bytes", type=int, nargs="+", default=[200])
    args = parser.parse_args()
    uvloop.run(_measure(list(itertools.product(args.lines, args.prompt_bytes))))


if __name__ == "__main__":
    main()
