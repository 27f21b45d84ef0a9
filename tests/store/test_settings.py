"""`store` and `responses` in the file."""

import functools

import pytest

from tests.support.gateways import TOKEN
from tests.support.processes import warmgate
from tests.support.stores import settings
from tests.support.tenants import as_, tenant
from tests.support.waiting import until
from warmgate.engine.config.config_file import load_config
from warmgate.engine.config.errors import FileError
from warmgate.engine.config.file_watch import FileWatch
from warmgate.gateway.cluster.discovery import is_this_machine_alone, parse_url
from warmgate.routing.protocol.store_address import parse_store


@pytest.mark.parametrize(
    ("url", "shown", "user", "password"),
    [
        ("redis://valkey", "redis://valkey:6379/0", "", ""),
        ("valkey://valkey:7000/2\n", "redis://valkey:7000/2", "", ""),
        ("rediss://me:p%40ss@[::1]/", "rediss://[::1]:6379/0", "me", "p@ss"),
        ("redis://:a/b+c=@d?e#f:g@host:1", "redis://host:1/0", "", "a/b+c=@d?e#f:g"),
        ("redis://only-a-password@host", "redis://host:6379/0", "", "only-a-password"),
        ("redis://:@host", "redis://host:6379/0", "", ""),
    ],
)
def test_a_url_is_shown_without_its_secrets(url, shown, user, password):
    address = parse_store(url)
    assert (str(address), address.user, address.password) == (shown, user, password)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("store: postgres://u:hunter2@db/x", "write redis://HOST"),
        ("store: redis://:hunter2", "write redis://HOST"),
        ("store: redis://:hunter2@host:99999", "write redis://HOST"),
        ("store: redis://host?password=hunter2", ":PASSWORD@"),
        ("store: redis://:hunter2@host/0?ssl_ca_certs=ca.pem", "only rediss://"),
        ("store: valkey:6379", "write redis://HOST"),
        ('store: ""', "Leave it out for SQLite"),
        ("store: {url: 'redis://:hunter2@host'}", "write some text"),
        ("store: \u201credis://:hunter2@host\u201d", "curly quotes"),
        ("store:redis://:hunter2@host: 6379", "unknown key"),
        ("store: redis://:${NOT_SET}@host", "NOT_SET"),
        ("store: None\nresponses: {keep_days: 1}", "`responses` needs a store"),
        ("responses: {}", "`keep_days` is missing"),
        ("responses: {keep_days: 0}", "above 0"),
        ("responses: {keep_days: 30d}", "write a number"),
        ("responses: {keep_days: .nan}", "write a number"),
        ("responses: true", "write a mapping"),
    ],
)
def test_a_mistake_names_its_line_and_not_the_password(tmp_path, line, message):
    (file := tmp_path / "warmgate.yaml").write_text(f"gateway: {{}}\n{line}\n")
    with pytest.raises(FileError) as raised:
        load_config(file, with_models=False)
    text = str(raised.value).removeprefix(str(file))
    assert text.startswith(":2: ") and message in text and "hunter2" not in text


@pytest.mark.parametrize(
    ("peers", "is_alone"),
    [
        ([], True),
        (["127.0.0.1:1", "127.0.0.1:2"], True),
        (["localhost:1"], True),
        (["127.0.0.1:1", "127.0.0.2:1"], False),
        (["192.0.2.1:1"], False),
        (["gateways.example:1"], False),
    ],
)
def test_which_peers_share_a_file(peers, is_alone):
    assert is_this_machine_alone(list(map(parse_url, peers))) == is_alone


def test_proxies_on_several_machines_need_a_store(launch):
    words = "--upstream", "127.0.0.1:1", "--peer", "127.0.0.1:2,127.0.0.2:2"
    done = warmgate("proxy", "-c", settings(launch), *words, env=TOKEN)
    assert done.returncode == 2 and "`store: none`" in done.stderr


async def test_an_edit_cannot_take_the_store_from_several_machines(tmp_path):
    load = functools.partial(load_config, with_models=False)
    (file := tmp_path / "f.yaml").write_text("store: redis://a\nresponses: {keep_days: 1}\n")
    watch = FileWatch(load(file), file, load)
    file.write_text("responses: {keep_days: 2}\n")
    await watch.reload(file.read_bytes(), spans_machines=True)
    assert watch.config.store and "several machines" in watch.note


async def test_with_none_nothing_is_kept_and_limits_still_count(rig, engine):
    limited = tenant("a", limits={"tokens_per_minute": 1000})
    gateway = await rig.gateway(engine, tenants=[limited], store="none")
    assert (await gateway.post(headers=as_("a"))).status == 200
    await until(gateway.inner.ledger.totals)
    await gateway.stop()
    assert not rig.state_folder.exists()
