"""Real nginx and HAProxy on the shipped files, with only addresses, ports and paths changed."""

import asyncio
import os
import socket
import ssl
from pathlib import Path

import aiohttp
import openai
import pytest
import trustme

from tests.support.gateways import CHAT, chat
from tests.support.upstreams import STREAM_HEAD, chunk, event, whole
from tests.support.waiting import free_port, require_program, until

DEPLOY = Path(__file__).parents[2] / "deploy"
AUTHORITY = trustme.CA()
TRUST = ssl.create_default_context(cadata=AUTHORITY.cert_pem.bytes().decode())
each_balancer = pytest.mark.parametrize("kind", ["nginx", "haproxy"])


def shipped(name, changes):
    text = (DEPLOY / name).read_text()
    for old, new in changes.items():
        assert old in text
        text = text.replace(old, new)
    return text


def nginx(folder, port, changes):
    site = shipped("nginx/warmgate.conf", changes | {"listen 443": f"listen 127.0.0.1:{port}"})
    kinds = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
    (folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {folder}/pid; events {{}} http {{ access_log off;"
        + "".join(f"{kind}_temp_path {folder};" for kind in kinds)
        + f"\n{site}}}"
    )
    return "nginx", "-e", "stderr", "-c", folder / "nginx.conf"


def haproxy(folder, port, changes):
    changes = changes | {"bind :443": f"bind 127.0.0.1:{port}", "/dev/log": "stderr"}
    if os.geteuid():  # only root can become another user
        changes |= {"user haproxy": "", "group haproxy": ""}
    (folder / "haproxy.cfg").write_text(shipped("haproxy/haproxy.cfg", changes))
    return "haproxy", "-f", folder / "haproxy.cfg"


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


async def balance(kind, launch, gateway_ports):
    require_program(kind)
    port, pem = free_port(), launch.folder / f"{kind}.pem"
    AUTHORITY.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    changes = {f"10.0.0.{n}:8000": f"127.0.0.1:{p}" for n, p in enumerate(gateway_ports, 1)}
    changes["/etc/warmgate/tls.pem"] = str(pem)
    configure = {"nginx": nginx, "haproxy": haproxy}[kind]
    started = launch.start(*configure(launch.folder, port, changes))
    await until(lambda: is_listening(port) or started.process.poll() is not None)
    assert started.process.poll() is None, started.output
    started.url = f"https://127.0.0.1:{port}"
    return started


@pytest.fixture
async def client():
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(ssl=TRUST)) as session:
        yield session


@pytest.fixture
async def url(kind, launch, rig, engine):
    ports = [(await rig.gateway(engine)).port for _ in range(3)]
    return (await balance(kind, launch, ports)).url


def sdk(url, **options):
    trusting = openai.DefaultAsyncHttpxClient(verify=TRUST)
    return openai.AsyncOpenAI(
        base_url=f"{url}/v1", api_key="none", max_retries=0, http_client=trusting, **options
    )


async def status(client, url, body=None):
    async with client.post(url + CHAT, json=body or chat()) as reply:
        await reply.read()
        return reply.status


@pytest.mark.slow
async def test_no_request_fails_while_each_gateway_restarts(launch):
    engines = [launch.sim("--sim-step-seconds", 0.02).url for _ in range(2)]
    ports = [free_port() for _ in range(3)]
    settings = launch.folder / "gateway.yaml"
    settings.write_text('gateway: {access_log: "-"}')

    def start(port):
        gateway = launch.proxy(engines, "-c", settings, port=port)
        gateway.close = gateway.kill_family  # asked nicely, each would wait for the balancers
        return gateway

    gateways = [start(port) for port in ports]
    urls = {kind: (await balance(kind, launch, ports)).url for kind in ("nginx", "haproxy")}
    ask = chat("Name three rivers.", max_tokens=25)
    with openai.OpenAI(base_url=f"{engines[0]}/v1", api_key="none") as direct:
        expected = direct.chat.completions.create(**ask).choices[0].message.content
    is_done = False

    async def stream_on(kind):
        async with sdk(urls[kind], default_headers={"x-request-id": kind}) as client:
            while not is_done:
                stream = await client.chat.completions.create(**ask, stream=True)
                choices = [piece.choices[0] async for piece in stream]
                assert "".join(choice.delta.content or "" for choice in choices) == expected
                assert choices[-1].finish_reason == "length"

    def serves_both(gateway):
        return all(f'"request_id":"{kind}"' in gateway.output for kind in urls)

    async with asyncio.TaskGroup() as clients:
        for kind in [*urls] * 6:
            clients.create_task(stream_on(kind))
        await until(lambda: all(map(serves_both, gateways)))
        for port, old in zip(ports, gateways, strict=True):
            old.process.terminate()
            assert await asyncio.to_thread(old.process.wait, 60) == 0
            new = await asyncio.to_thread(start, port)
            await until(lambda new=new: serves_both(new))
        is_done = True


@each_balancer
async def test_each_event_passes_at_once_and_so_does_a_hang_up(url, engine):
    @engine.answers
    async def first_token_only(seen):
        seen.send(STREAM_HEAD + chunk(event("a")))

    async with asyncio.timeout(20), sdk(url) as client:
        stream = await client.chat.completions.create(**chat(), stream=True)
        [seen] = engine.seen
        for this, following in ("ab", "bc", "cd"):
            assert (await anext(stream)).choices[0].delta.content == this
            seen.send(chunk(event(following)))
    await until(lambda: seen.hung_up)


@each_balancer
async def test_a_client_that_leaves_before_the_answer_frees_the_engine(url, engine):
    engine.holds()
    async with sdk(url) as client:
        waiting = asyncio.ensure_future(client.chat.completions.create(**chat()))
        [seen] = await until(lambda: engine.seen)
        waiting.cancel()
        await until(lambda: seen.hung_up)


@pytest.mark.slow
@each_balancer
async def test_the_largest_body_gets_past_dead_gateways(
    kind, launch, client, gateway, engine, dead_port
):
    balancer = await balance(kind, launch, [dead_port, dead_port, gateway.port])
    body = b'{"model": "m", "padding": "'.ljust(2**26 - 2, b"x") + b'"}'

    async def pieces():
        yield body

    headers = {"Content-Type": "application/json"}
    async with client.post(balancer.url + CHAT, data=pieces(), headers=headers) as reply:
        assert reply.status == 200
    assert [seen.body == body for seen in engine.seen] == [True]


@each_balancer
async def test_an_unready_gateway_is_passed_over(kind, launch, client, rig, engine, dead_port):
    unready = await rig.gateway(f"http://127.0.0.1:{dead_port}", wait=False)
    assert (await unready.post()).status == 503
    ports = [unready.port, *[(await rig.gateway(engine)).port for _ in range(2)]]
    balancer = await balance(kind, launch, ports)
    if kind == "haproxy":  # it trusts each server until its first check
        await until(lambda: "node1 is DOWN" in balancer.output)
    assert [await status(client, balancer.url) for _ in range(9)] == [200] * 9


@each_balancer
async def test_refusals_are_not_sent_again_and_shut_out_no_gateway(client, url, engine):
    @engine.answers
    async def as_asked(seen):
        seen.send(whole(status=int(seen.body.split(b'"')[-2])))

    for code in (429, 500, 502):
        assert await status(client, url, chat(user=str(code))) == code
    assert len(engine.seen) == 3
    for code in (503, 503, 503, 200):
        assert await status(client, url, chat(user=str(code))) == code


@each_balancer
async def test_metrics_are_not_public(client, url):
    for path, code in (("/metrics", 404), ("/readyz", 200)):
        async with client.get(url + path) as reply:
            assert reply.status == code
