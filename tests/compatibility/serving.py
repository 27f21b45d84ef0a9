"""Facts from a real `serve` with simulated engines, and from a `proxy` in front of it."""

import asyncio
import io
import json
import os
import re
import ssl

import aiohttp
import psutil
import trustme
from prometheus_client.parser import text_string_to_metric_families

from tests.compatibility.subject import leaves
from tests.support.processes import http
from tests.support.upstreams import DONE, END, STREAM_HEAD, Upstream, chunk, event
from tests.support.waiting import free_port, until

CHAT = {"model": "m", "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
FORWARDED = """
/v1/chat/completions /v1/chat/completions/batch /v1/completions /v1/responses /v1/messages
/v1/messages/count_tokens /v1/embeddings /v2/embed /pooling /classify /score /v1/score
/generative_scoring /rerank /v1/rerank /v2/rerank /v1/audio/transcriptions /v1/audio/translations
/tokenize /detokenize
""".split()
OWN = "/v1/models /v1/models/m /livez /readyz /health /metrics /status /metrics/targets".split()
# Of a command's JSON, only what the documentation shows is public.
DOCUMENTED = {
    "status": """nodes name gateway ready reason drained models state wanted queued replicas id
        model restarts url parts node pid gpus cards warnings""",
    "plan": "fits problems notes changes model action restarts clients_wait replicas parts node"
    " gpus cards command",
    "doctor": "ok findings node check level text",
}


def fields(name, text):
    for path, value in leaves(json.loads(text)):
        if value is None:
            continue  # It says nothing of the field's type, and a later release may fill it in.
        if name not in DOCUMENTED or path.rpartition(".")[2] in DOCUMENTED[name].split():
            kind = "number" if type(value) in (int, float) else type(value).__name__
            yield f"{name}: {re.sub(r'[0-9]+]', ']', path)} is a {kind}"


def metrics(whose, page):
    for family in text_string_to_metric_families(page.decode()):
        for sample in family.samples if family.name.startswith("warmgate_") else ():
            yield f"{whose}: {family.type} {sample.name}{{{','.join(sorted(sample.labels))}}}"


def cluster(subject):
    launch, model = subject.launch, {"source": "m", "engine": "sim"}
    env = {"WARMGATE_CLUSTER_TOKEN": "token", "HF_TOKEN": "for-the-hub"}
    served = launch.serve("-c", launch.file(model), program=subject.bin / "warmgate", env=env)
    served.ready()
    status = served.ask("status", "--json").stdout
    yield from fields("status", status)
    [replica] = json.loads(status)["replicas"]
    yield f"a model is {json.loads(status)['models'][0]['state']}, a replica {replica['state']}"
    if psutil.Process(replica["parts"][0]["pid"]).environ().get("HF_TOKEN") == "for-the-hub":
        yield "HF_TOKEN reaches engines"
    edited = launch.file(model | {"engine_args": {"seed": 1}}, name="edited.yaml")
    plan = served.ask("plan", "-c", edited, "--json").stdout
    yield from fields("plan", plan)
    yield f"an edit's action is {json.loads(plan)['changes'][0]['action']}"
    no_vllm = {"XDG_DATA_HOME": str(launch.folder), "PATH": os.defpath}  # running it is slow
    doctor = subject.run("doctor", "--json", env=no_vllm)
    assert doctor.stdout, doctor.stderr
    yield from fields("doctor", doctor.stdout)

    code, headers, _ = http(f"{served.url}/v1/chat/completions", CHAT)
    yield f"a chat gets {code}, from {headers['x-warmgate-replica']}"
    yield from metrics("controller", http(f"{served.url}/metrics/controller")[2])
    for target in json.loads(http(f"{served.url}/metrics/targets")[2]):
        yield from (
            f"a {target['labels']['role']} target has {label}" for label in target["labels"]
        )
    yield f"/metrics/engines/ID answers {http(f'{served.url}/metrics/engines/' + replica['id'])[0]}"
    for words in (["logs", replica["id"]], ["logs", "nobody"], ["drain", "nowhere"], ["down"]):
        yield f"{' '.join(words)} exits with {served.ask(*words).returncode}"
    yield f"serve then exits with {served.process.wait(60)}"


async def proxy(subject):
    folder, port, authority = subject.launch.folder, free_port(), trustme.CA()
    authority.issue_cert("127.0.0.1").configure_cert(tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER))
    authority.cert_pem.write_to_path(folder / "authority.pem")
    upstream = await Upstream(key="upstream-key").start(ssl=tls)
    (folder / "keys").write_bytes("# Ours\r\nfile-one, file#two\r\n".encode("utf-16"))
    env = {
        "WARMGATE_API_KEYS": "key-one,key-two",
        "WARMGATE_API_KEYS_FILE": str(folder / "keys"),
        "WARMGATE_UPSTREAM_KEYS": "upstream-key",
        "SSL_CERT_FILE": str(folder / "authority.pem"),
    }
    file = subject.launch.file(gateway={"access_log": "access.log", "cors_origins": ["*"]})
    words = "proxy", "--upstream", f"https://{upstream.id}", "--port", port, "-c", file
    gateway = subject.start(*words, env=env)
    gateway.close = gateway.kill_family  # asked nicely, it would wait for a load balancer
    url, key = f"http://127.0.0.1:{port}", {"Authorization": "Bearer key-one"}

    async def is_ready():
        return (await asyncio.to_thread(http, f"{url}/readyz"))[0] == 200

    await until(is_ready, 60)
    facts = ["WARMGATE_UPSTREAM_KEYS and SSL_CERT_FILE open an upstream"]
    async with aiohttp.ClientSession(url) as session:

        async def ask(method, path, **options):
            async with session.request(method, path, **options) as reply:
                reply.body = await reply.read()
                return reply

        for path in FORWARDED:
            form = aiohttp.FormData({"model": "m", "file": io.BytesIO(b"sound")})
            body = {"data": form} if "audio" in path else {"json": CHAT}
            reply = await ask("POST", f"{path}?a=b", headers=key, **body)
            facts.append(
                f"POST {path} answers {reply.status}, by way of {upstream.seen[-1].target}"
            )
        for path in OWN:
            keyed, bare = await ask("GET", path, headers=key), await ask("GET", path)
            facts.append(f"GET {path} answers {keyed.status}, and without a key {bare.status}")
        for one in ("key-two", "file-one", "file#two", "Ours"):
            reply = await ask("GET", "/v1/models", headers={"x-api-key": one})
            facts.append(f"x-api-key: {one} gets {reply.status}")

        @upstream.answers
        async def streamed(seen):
            last = event("b").replace(b"null", b'"stop"')
            seen.send(STREAM_HEAD + chunk(event("a") + last + DONE) + END)

        sent = {"x-request-id": "ours", "x-warmgate-explain": "1", "Origin": "https://a.example"}
        sent |= key | {"x-other": "passes"}
        reply = await ask("POST", FORWARDED[0], json=CHAT | {"stream": True}, headers=sent)
        for name in ("x-warmgate-replica", "x-warmgate-decision"):
            facts.append(f"a stream has {name}: {name in reply.headers}")
        for name in ("x-request-id", "x-accel-buffering", "access-control-allow-origin"):
            facts.append(f"a stream has {name}: {reply.headers.get(name)}")
        for name in sent:
            facts.append(f"the engine gets {name}: {upstream.seen[-1].headers.get(name)}")
        facts += metrics("gateway", (await ask("GET", "/metrics")).body)
    log = folder / "access.log"
    [line] = await until(lambda: [x for x in log.read_text().splitlines() if '"ours"' in x])
    await upstream.stop()
    return [*facts, *fields("access log", line)]
