"""Facts from a `proxy` with tenants, a route and stored responses, before a simulated engine."""

import json
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from tests.compatibility.serving import CHAT, fields, metrics
from tests.support.processes import http
from tests.support.tenants import entry
from tests.support.waiting import free_port, wait_for

HEADERS = "x-ratelimit", "retry-after", "x-should-retry", "x-warmgate-model"
TENANTS = [
    entry("admin", admin=True),
    entry("few", limits={"requests_per_minute": 1, "tokens_per_minute": 1000}, models=["m"]),
    entry("poor", limits={"tokens_per_day": 1}),
]


def teams(subject):
    launch, url = subject.launch, f"http://127.0.0.1:{(port := free_port())}"
    file = launch.file(
        tenants=TENANTS,
        routes=[{"name": "route", "to": "m"}],
        responses={"keep_days": 1},
        gateway={"access_log": "access.log"},
    )
    env = {"XDG_STATE_HOME": str(launch.folder)}
    words = "proxy", "--upstream", launch.sim().url, "--port", port, "-c", file
    gateway = subject.start(*words, env=env)
    gateway.close = gateway.kill_family
    wait_for(lambda: http(f"{url}/readyz")[0] == 200)

    def ask(case, tenant, path="/v1/chat/completions", body=CHAT, method=None, **headers):
        headers |= {"x-api-key": f"sk-{tenant}", "Content-Type": "application/json"}
        data = body and json.dumps(body).encode()
        try:
            reply = urlopen(Request(url + path, data, headers, method=method), timeout=30)
        except HTTPError as error:
            reply = error
        with reply:
            document = json.load(reply)
        facts.append(f"{case}: {reply.status} {(document.get('error') or {}).get('code')}")
        named = (name.lower() for name in reply.headers if name.lower().startswith(HEADERS))
        facts.extend(f"{case}: has {name}" for name in named)
        return document

    facts = []
    ask("within limits", "few")
    ask("past a minute's limit", "few")
    ask("a name that is not the tenant's", "few", body=CHAT | {"model": "route"})
    ask("the status without admin", "few", "/status.json", None)
    ask("the day's first", "poor")
    ask("past the day's tokens", "poor")
    ask("a route", "admin", body=CHAT | {"model": "route"}, **{"x-warmgate-priority": "low"})
    ask("an unknown priority", "admin", **{"x-warmgate-priority": "urgent"})
    turn = {"model": "m", "input": "Hello", "max_output_tokens": 2}
    id = ask("a response", "admin", "/v1/responses", turn)["id"]
    ask("its next turn", "admin", "/v1/responses", turn | {"previous_response_id": id})
    ask("GET of it", "admin", f"/v1/responses/{id}", None)
    ask("its input_items", "admin", f"/v1/responses/{id}/input_items", None)
    ask("DELETE of it", "admin", f"/v1/responses/{id}", None, "DELETE")
    ask("GET after that", "admin", f"/v1/responses/{id}", None)
    ask("an unknown earlier turn", "admin", "/v1/responses", turn | {"previous_response_id": "x"})

    def usage():
        text = subject.run("usage", "--json", env=env).stdout
        return text and json.loads(text)["usage"] and text

    facts += fields("usage", wait_for(usage))
    facts += metrics("gateway", http(f"{url}/metrics", key="sk-admin")[2])
    log = (launch.folder / "access.log").read_text().splitlines()
    facts += fields("access log", next(line for line in log if json.loads(line)["model_route"]))
    lines = subject.run("key").stdout.splitlines()
    return [*facts, f"key prints {len(lines)} lines, with sha256: {'sha256:' in lines[1]}"]
