"""`warmgate batch` as a process, against real gateways and scripted servers."""

import asyncio
import itertools
import json
import socket
import ssl
import time

import pytest
import trustme

from tests.support.gateways import CHAT, chat
from tests.support.processes import WARMGATE, warmgate
from tests.support.tenants import set_tenants, tenant
from tests.support.upstreams import whole
from tests.support.waiting import until


class Job:
    def __init__(self, launch):
        self.launch = launch
        self.input, self.output = launch.folder / "in.jsonl", launch.folder / "out.jsonl"

    def write(self, *lines):
        self.input.write_text("".join(f"{line}\n" for line in lines))

    def fill(self, count):
        self.write(*map(line, range(count)))
        return sorted(map(str, range(count)))

    def words(self, server, *more):
        return (
            "batch",
            self.input,
            "-o",
            self.output,
            "--url",
            getattr(server, "url", server),
            *more,
        )

    async def run(self, server, *more, **options):
        return await asyncio.to_thread(warmgate, *self.words(server, *more), seconds=60, **options)

    def start(self, server, *more):
        return self.launch.start(WARMGATE, *self.words(server, *more))

    @property
    def count(self):
        return self.output.read_bytes().count(b"\n") if self.output.exists() else 0

    @property
    def lines(self):
        return [json.loads(line) for line in self.output.read_text().splitlines()]

    @property
    def succeeded(self):
        good = (one for one in self.lines if (one["response"] or {}).get("status_code") == 200)
        return sorted(one["custom_id"] for one in good)


@pytest.fixture
def job(launch):
    return Job(launch)


def line(id, model="m", **fields):
    body = chat(str(id), model=model)
    return json.dumps({"custom_id": str(id), "method": "POST", "url": CHAT, "body": body} | fields)


def id_of(seen):
    return json.loads(seen.body)["messages"][0]["content"]


def error(status, code, headers=b""):
    return whole(json.dumps({"error": {"message": code, "code": code}}).encode(), status, headers)


async def test_a_file_through_a_gateway_and_an_engine(job, launch, rig):
    gateway = await rig.gateway(launch.sim("--sim-step-seconds", 0.001))
    streamed = line("a", body=chat(stream=True, max_tokens=3))
    embedding = line("b", url="/v1/embeddings", body={"model": "m", "input": "hi"})
    bad = ["{", line("a"), line("c", url=gateway.url + CHAT), line("d", model="typo")]
    job.write(streamed, "", embedding, *bad)
    done = await job.run(gateway)
    assert done.returncode == 1 and "2 succeeded, 2 failed, 2 skipped" in done.stdout
    assert all(f"in.jsonl:{number}: " in done.stderr for number in (4, 5, 6, 7))
    found = {one["custom_id"]: one for one in job.lines}
    assert job.count == 4 and list(found["a"]) == ["id", "custom_id", "response", "error"]
    assert found["a"]["response"]["body"]["usage"]["completion_tokens"] == 3
    assert found["a"]["response"]["request_id"] and found["a"]["error"] is None
    assert found["b"]["response"]["body"]["data"][0]["embedding"]
    assert found["c"]["response"] is None and "Line 6" in found["c"]["error"]["message"]
    assert found["d"]["response"]["status_code"] == 404

    job.output.chmod(0o600)
    job.write(line("d"), line("c"), embedding, streamed)
    assert (await job.run(gateway)).returncode == 0
    assert job.succeeded == [*"abcd"] and job.count == 4 and found["a"] in job.lines
    assert job.output.stat().st_mode & 0o777 == 0o600 and not list(launch.folder.glob(".out*"))


async def test_it_goes_on_after_kills_and_admits_no_second_run(job, engine):
    ids, allowed = job.fill(120), 0

    @engine.answers
    async def _(seen):
        nonlocal allowed
        if (allowed := allowed - 1) >= 0:
            seen.send(whole(b'{\n"ok": true\n}'))

    for total in (40, 80):
        allowed, running = total - job.count, job.start(engine)
        await until(lambda total=total: job.count == total)
        if total == 40:
            second = await job.run(engine)
            assert second.returncode == 1 and "Another run" in second.stderr
        running.kill_family()
        await until(lambda: all(seen.hung_up for seen in engine.seen[-1:]))
        job.output.write_bytes(job.output.read_bytes()[:-20])
    allowed, before = 1000, len(engine.seen)
    assert (await job.run(engine)).returncode == 0
    assert job.succeeded == ids and job.count == 120 and len(engine.seen) - before == 41
    assert {seen.headers["x-warmgate-priority"] for seen in engine.seen} == {"low"}


async def test_it_leaves_other_files_alone(job, engine):
    job.fill(2)
    await job.run(engine)
    ours, source = job.output.read_bytes(), job.input.read_bytes()
    for content, lines, problem in [
        (b"notes without a newline", [line(0)], "is not a line"),
        (source, [line(0)], "is not a line"),
        (ours.replace(b"_wg", b"_"), [line(0), line(1)], "is not a line"),
        (ours + ours[:30], [line(0)], "does not have"),
        (ours, [line(0), line(1, model="n")], "another request"),
        (ours * 2, [line(0), line(1)], "a second time"),
    ]:
        job.write(*lines)
        job.output.write_bytes(content)
        done = await job.run(engine, "--retry-failed")
        assert done.returncode == 2 and problem in done.stderr
        assert job.output.read_bytes() == content
    job.output.unlink()
    job.output.hardlink_to(job.input)
    assert "is the input" in (await job.run(engine)).stderr
    assert job.input.read_bytes() == source and len(engine.seen) == 2


async def test_it_waits_as_long_as_a_refusal_says(job, engine):
    ids, times = job.fill(3), {}

    @engine.answers
    async def _(seen):
        times.setdefault(id_of(seen), []).append(time.monotonic())
        is_first = len(times[id_of(seen)]) == 1
        seen.send(error(429, "rate_limit_exceeded", b"Retry-After: 1\r\n") if is_first else whole())

    assert (await job.run(engine, "--patience", 0.1)).returncode == 0 and job.succeeded == ids
    assert all(second - first >= 1 for first, second in times.values())


async def test_a_request_that_is_refused_for_long_holds_up_no_other(job, engine):
    ids = job.fill(200)

    @engine.answers
    async def _(seen):
        is_refused = id_of(seen) == id_of(engine.seen[0]) and job.count < 199
        # The first refusals shrink the window as far as they can.
        is_refused |= len(engine.seen) < 80
        seen.send(error(429, "full", b"Retry-After: 0.01\r\n") if is_refused else whole())

    assert (await job.run(engine)).returncode == 0 and job.succeeded == ids


async def test_a_wrong_key_or_a_used_up_quota_leaves_the_rest(job, launch, rig):
    team = tenant("team", limits={"tokens_per_day": 300}, private_cache=False)
    gateway = await rig.gateway(launch.sim("--sim-step-seconds", 0.001), tenants=[team])
    ids, key = job.fill(80), {"WARMGATE_API_KEYS": "sk-team,sk-other"}
    done = await job.run(gateway, env={"WARMGATE_API_KEYS": "sk-wrong"})
    assert done.returncode == 1 and "Set WARMGATE_API_KEYS" in done.stderr and not job.count
    done = await job.run(gateway, env=key)
    assert done.returncode == 1 and "tokens_per_day" in done.stderr and " left" in done.stdout
    assert 0 < len(job.succeeded) == job.count < 80
    set_tenants(gateway, tenant("team", private_cache=False))
    assert (await job.run(gateway, env=key)).returncode == 0 and job.succeeded == ids


async def test_it_outlasts_a_gateway_that_is_away(job, rig, engine):
    ids, answers = job.fill(60), itertools.count()

    @engine.answers
    async def _(seen):
        if next(answers) < 20:
            seen.send(whole())

    running = job.start(engine)
    await until(lambda: job.count == 20)
    await engine.stop()
    await until(lambda: "Trying again" in running.output)
    listener = socket.create_server(("127.0.0.1", engine.port))
    await rig.gateway(await rig.upstream(), listener=listener)
    await until(lambda: running.process.poll() is not None)
    assert running.process.returncode == 0 and job.succeeded == ids and job.count == 60


async def test_its_patience_ends_for_one_model_or_for_the_gateway(job, engine):
    job.write(*(line(f"{model}{n}", model) for model in "mno" for n in range(20)))

    @engine.answers
    async def _(seen):
        seen.send(whole() if id_of(seen)[0] == "n" else error(503, "model_unavailable"))

    done = await job.run(engine, "--patience", 0.1)
    assert done.returncode == 1 and "20 succeeded, 0 failed, 40 left" in done.stdout
    await engine.stop()
    done = await job.run(engine, "--patience", 0.1)
    assert done.returncode == 1 and "still refuses connections" in done.stderr and job.count == 20


async def test_a_request_that_always_fails_costs_only_its_line(job, engine):
    ids = job.fill(4)

    @engine.answers
    async def _(seen):
        if id_of(seen) == "0":
            seen.writer.transport.abort()
        else:
            seen.send(
                {"1": error(500, "oops"), "2": whole(b"<html>", 413)}.get(id_of(seen), whole())
            )

    assert (await job.run(engine)).returncode == 1 and job.succeeded == ["3"]
    codes = {one["custom_id"]: one["error"]["code"] for one in job.lines if one["error"]}
    assert codes == {"0": "no_response", "2": "invalid_response"} and job.count == 4
    assert [id_of(seen) for seen in engine.seen].count("1") == 5
    del engine.answer
    assert (await job.run(engine)).returncode == 1
    assert (await job.run(engine, "--retry-failed")).returncode == 0
    assert job.succeeded == ids and job.count == 4


async def test_a_redirect_is_not_followed(job, rig, engine):
    job.fill(1)
    other = await rig.upstream()

    @engine.answers
    async def _(seen):
        seen.send(whole(b"", 307, b"Location: %b\r\n" % other.url.encode()))

    done = await job.run(engine)
    assert done.returncode == 1 and "Redirects" in done.stderr and not (other.seen or job.count)


async def test_a_wrong_url_fails_no_line(job, gateway):
    job.fill(3)
    done = await job.run(f"{gateway.url}/typo")
    assert done.returncode == 1 and "check that --url" in done.stderr and not job.count


async def test_https(job, rig, tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    url, ids = f"https://{(await rig.upstream(ssl=context)).id}/v1", job.fill(2)
    done = await job.run(url)
    assert done.returncode == 1 and "SSL_CERT_FILE" in done.stderr and not job.count
    done = await job.run(url, env={"SSL_CERT_FILE": str(tmp_path / "ca.pem")})
    assert done.returncode == 0 and job.succeeded == ids


async def test_a_full_disk_loses_nothing(job, engine):
    ids = job.fill(30)
    done = await job.run(engine, prefix=["prlimit", "--fsize=1000"])
    assert done.returncode == 1 and "out.jsonl cannot be written" in done.stderr
    assert (await job.run(engine)).returncode == 0 and job.succeeded == ids


async def test_what_cannot_start_says_why(job, engine):
    assert "cannot be read" in (await job.run(engine)).stderr and not job.output.exists()
    job.write(json.dumps(json.loads(line(1)), indent=2))
    assert "one JSON object on each line" in (await job.run(engine)).stderr
    job.output = job.launch.folder
    assert "not a plain file" in (await job.run(engine)).stderr
