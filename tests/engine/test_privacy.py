"""Our code in an engine that guards media and salts, and the secrets that an engine gets."""

import asyncio
import socket
from types import SimpleNamespace

import pytest
import yaml

from tests.support.media import PNG, MediaServer
from warmgate.engine.config.config_file import load_config
from warmgate.engine.config.errors import FileError
from warmgate.engine.node.engine_secrets import hide_secrets, inheritable
from warmgate.engine.node.guard.warmgate_privacy import media, middleware
from warmgate.routing.protocol import hosts


class Refused(Exception):
    pass


@pytest.fixture(params=["in a task", "in a thread"])
def fetch(request, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")

    async def fetch(url, *listed):
        rule = media.Rule(listed, Refused)
        if request.param == "in a thread":
            client = media.sync_client(rule)
            page = (await asyncio.to_thread(client.get, url, timeout=20)).content
            assert not client.cookies
            return page
        async with media.async_client(rule) as client, client.get(url) as reply:
            assert not len(client.cookie_jar)
            return await reply.read()

    return fetch


async def test_only_a_listed_host_is_fetched_from_also_after_a_redirect(fetch):
    with MediaServer() as listed, MediaServer() as inner:
        again = listed.url("localhost", to=listed.url("localhost"))
        assert await fetch(again, "local*") == PNG
        assert [one["Host"] for one in listed.seen] == [again.split("/")[2]] * 2
        for url in (inner.url(), inner.url("0x7f.1"), listed.url("localhost", to=inner.url())):
            with pytest.raises(Refused, match="media_hosts"):
                await fetch(url, "localhost")
        assert not inner.seen


async def test_a_name_cannot_change_its_address_between_the_check_and_the_connection(
    fetch, monkeypatch
):
    """Here 127.0.0.2 stands for a public address, at which nothing listens."""
    answers, real = iter(["127.0.0.2"]), socket.getaddrinfo

    def look_up(host, *others, **options):
        return real(next(answers, "127.0.0.1") if host == "a.example" else host, *others, **options)

    async def resolve(self, host, port, family):
        found = {"hostname": host, "port": port, "family": socket.AF_INET, "proto": 0, "flags": 0}
        return [found | {"host": look_up(host, port)[0][4][0]}]

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.setattr(media.aiohttp.ThreadedResolver, "resolve", resolve)
    monkeypatch.setattr(media, "is_inner", lambda address: address != "127.0.0.2")
    with MediaServer() as inner:
        with pytest.raises((Refused, OSError)):
            await fetch(inner.url("a.example"))
        assert not inner.seen and next(answers, None) is None


@pytest.mark.parametrize("is_inner", [media.is_inner, hosts.is_inner])
def test_engine_and_gateway_agree_on_what_is_inner(is_inner):
    inner = "127.0.0.2 0.0.0.0 172.16.0.1 169.254.0.9 100.64.0.1 224.0.0.1 :: ::1 fd00::1 fec0::1 "
    inner += "::ffff:192.168.0.1 64:ff9b::7f00:1 2002:a00:1:: ::a00:1"
    public = "8.8.8.8 2001:4860::1 ::ffff:8.8.8.8 64:ff9b::808:808"
    assert all(map(is_inner, inner.split())) and not any(map(is_inner, public.split()))


async def through(kind, engine, path, headers, work):
    sent = []

    async def app(scope, receive, send):
        if scope["type"] == "http":
            sent.append(work())

    async def send(message):
        sent.append(message.get("status"))

    outer = kind(app)
    server = SimpleNamespace(state=SimpleNamespace(engine_client=engine))
    await outer({"type": "lifespan", "app": server}, None, send)
    await outer({"type": "http", "path": path, "headers": headers}, None, send)
    return sent[0]


async def test_a_vllm_that_it_does_not_know_refuses_only_what_needs_it(monkeypatch):
    monkeypatch.setattr(middleware, "_warnings", [])
    engine = SimpleNamespace(
        model_config=SimpleNamespace(allowed_media_domains=["warmgate.invalid"])
    )
    salt = [(middleware.SALT_HEADER, b"s")]
    for path, headers, expected in [
        ("/v2/embed", salt, 400),
        ("/v2/embed", [], "served"),
        ("/v1/completions", salt, "served"),
    ]:
        assert await through(middleware.Salts, engine, path, headers, lambda: "served") == expected
    assert await through(middleware.MediaGuard, engine, "/", [], lambda: "served") == "served"
    assert engine.model_config.allowed_media_domains and len(set(middleware._warnings)) == 3


async def test_prompts_and_media_get_the_salt_and_without_one_stay_as_they_are():
    def same(prompt):
        return prompt

    prompt = {"multi_modal_data": {"image": [1]}, "media_io_kwargs": {"image": {"mode": "L"}}}
    for headers in ([], [(middleware.SALT_HEADER, b"s")]):
        renderer = SimpleNamespace(process_for_engine=same, process_for_engine_async=same)
        config = SimpleNamespace(is_multimodal_model=True)
        engine = SimpleNamespace(generate=same, encode=same, renderer=renderer, model_config=config)

        def work(engine=engine):
            return engine.encode(prompt=engine.renderer.process_for_engine(prompt))

        found = await through(middleware.Salts, engine, "/v2/embed", headers, work)
        assert (found is prompt) == (not headers)
    assert found["cache_salt"] == "s"
    assert found["media_io_kwargs"]["image"] == {"mode": "L", "cache_salt": "s"}


def test_an_engine_inherits_no_secret_that_it_does_not_read():
    kept = "PATH HOME HF_TOKEN AWS_SECRET_ACCESS_KEY https_proxy TOKENIZERS_PARALLELISM MY_SETTING"
    withheld = (
        "STORE_PASSWORD REDIS_PASSWORD OPENAI_API_KEY WARMGATE_UPSTREAM_KEYS DSN VLLM_API_KEY"
    )
    environment = dict.fromkeys(f"{kept} {withheld}".split(), "x")
    assert list(inheritable(environment, ["DSN", "HOME", "HF_TOKEN"])) == kept.split()


def test_a_variables_value_is_in_a_private_file_and_not_in_the_command(launch, monkeypatch):
    monkeypatch.setenv("SECRET", "hunter2")
    options = {
        "otlp_traces_endpoint": "http://u:${SECRET}@a",
        "lora_modules": ["a=b", "c=${SECRET}"],
    }
    file = launch.file(
        {"source": "a/b", "engine_args": options | {"seed": 1}, "env": {"A": "${B}"}}
    )
    [spec], scratch = (config := load_config(file)).models, launch.folder / "scratch"
    command = hide_secrets(["vllm", "serve", "a/b", *spec.flags], spec, scratch)
    assert command[3:6] == ["--seed", "1", "--config"] and "hunter2" not in str(command)
    assert scratch.stat().st_mode & 0o777 == 0o700 and config.variables == ("B", "SECRET")
    assert yaml.safe_load((scratch / "options.yaml").read_text()) == {
        "lora-modules": ["a=b", "c=hunter2"],
        "otlp-traces-endpoint=http://u:hunter2@a": True,
    }


@pytest.mark.parametrize(
    "text",
    [
        "tenants: [{name: a, keys:hunter2}]",
        "tenants: [{name: a, keys: a, hunter2}]",
        "tenants: [{name: a, keys: {hunter2}}]",
        "tenants: [{name: a, keys: [hunter2]}]",
        "tenants: [{name: a, keys: [*hunter2]}]",
        "tenants: [{name: a, keys: [!hunter2!x a]}]",
        "tenants: [{name: a, hunter2: b}]",
        "tenants: {hunter2: a, hunter2: b}",
        "models: [{source: a, env: {TOKEN=hunter2}}]",
        "models: [{source: a, env: {TOKEN:hunter2}}]",
        "models: [{source: a, env: {TOKEN: a,hunter2}}]",
        "models: [{source: a, engine_args: {--api-key hunter2}}]",
        "models: [{source: a, engine_args: {api_key: hunter2}}]",
        "store: {hunter2@host}",
    ],
)
def test_no_slip_puts_a_secret_into_an_error(tmp_path, text):
    (file := tmp_path / "w.yaml").write_text(f"gateway: {{}}\n{text}\n")
    with pytest.raises(FileError, match=r"w\.yaml:2: ") as raised:
        load_config(file, with_models="models" in text)
    assert "hunter2" not in str(raised.value)
