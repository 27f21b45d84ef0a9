"""Taking something away never gives anybody more, and a revocation that waits is loud."""

import json
import random

import pytest
import yaml

from tests.support.gateways import TOKEN, chat
from tests.support.processes import WARMGATE, http, warmgate
from tests.support.tenants import as_, entry, set_tenants, tenant
from tests.support.waiting import free_port, until, wait_for
from warmgate.cli.listening import with_keys_apart
from warmgate.engine.config import file_watch
from warmgate.engine.config.config_file import load_config
from warmgate.engine.config.file_watch import FileWatch, Poller
from warmgate.gateway.errors import Refusal
from warmgate.gateway.tenants.caller import ANYONE
from warmgate.gateway.tenants.keys import Keys
from warmgate.routing.protocol.tenants import RANK, TenantLimits

MODELS, NAMES = ("chat", "chat-large", "embed"), ("team", "team2", "default", "ops")
LIMITS = TenantLimits.__struct_fields__
IN_KEY_FILE = ("sk-first-0123456789", "sk-second-0123456789")
STUMPS = [key[:end] for key in IN_KEY_FILE for end in range(1, len(key))]
CALLERS = [None, "sk-shared", *IN_KEY_FILE, *STUMPS, *(f"sk-{name}" for name in NAMES)]


class World:
    """A file and a key file, followed as `proxy` follows them."""

    def __init__(self, folder, text, env):
        self.path, self.key_file = folder / "w.yaml", folder / "keys"
        self.path.write_text(text)
        self.key_file.write_text("\n".join(IN_KEY_FILE) + "\n")
        self.watch = FileWatch(self._load(self.path), self.path, self._load)
        self.keys = Keys(env(self.key_file), Poller, self.watch.config.tenants)

    def _load(self, path):
        return with_keys_apart(load_config(path, with_models=False), path)

    async def write(self, text):
        self.path.unlink(missing_ok=True) if text is None else self.path.write_text(text)
        await self.watch.reload("it is gone" if text is None else text.encode())
        self.keys.set_tenants(self.watch.config.tenants)

    def rights(self):
        return {(key, right) for key in CALLERS for right in self._rights_of(key)}

    def _rights_of(self, key):
        try:
            caller = key and self.keys.caller_of(key) if self.keys.required else ANYONE
            own = caller and caller.tenant
        except Refusal:
            own = None
        if not own:
            return []
        limits = own.limits or TenantLimits()
        return [
            f"the data of {own.name}",
            *filter(own.may_use, MODELS),
            *(f"no {name}" for name in LIMITS if getattr(limits, name) is None),
            *["normal priority"] * (RANK[own.priority] <= 0),
            *["admin"] * own.admin,
            *["a shared cache"] * (not own.private_cache),
        ]


def some_tenant(draw, name):
    terms = {
        "models": draw.sample(MODELS, draw.randint(1, 2)),
        "limits": dict.fromkeys(draw.sample(LIMITS, 2), 100),
        "priority": draw.choice(list(RANK)),
        "admin": draw.random() < 0.5,
        "private_cache": draw.random() < 0.5,
    }
    pairs = [*entry(name).items(), *draw.sample(list(terms.items()), draw.randint(0, 5))]
    return dict(draw.sample(pairs, len(pairs)))


def text_of(tenants, style):
    prices = {model: {"prompt": 1, "completion": 1} for model in MODELS}
    document = {"prices": prices, "tenants": tenants}
    return yaml.safe_dump(document, sort_keys=False, default_flow_style=style)


@pytest.fixture(autouse=True)
def no_pause(monkeypatch):
    monkeypatch.setattr(file_watch, "STILL_SECONDS", 0)


@pytest.mark.parametrize("seed", range(24))
async def test_no_sequence_of_removals_and_cut_off_writes_gives_more(tmp_path, seed):
    draw = random.Random(seed)
    tenants = [some_tenant(draw, name) for name in draw.sample(NAMES, draw.randint(1, 4))]
    style, has_keys = draw.choice([False, None]), seed % 3
    own = {"WARMGATE_API_KEYS": "sk-shared"}
    world = World(
        tmp_path,
        text_of(tenants, style),
        lambda file: own | {"WARMGATE_API_KEYS_FILE": str(file)} if has_keys else {},
    )
    granted = world.rights()
    assert granted
    for _ in range(60):
        step, whole = draw.random(), text_of(tenants, style)
        if step < 0.08 and tenants:
            if step < 0.04:
                tenants.pop(draw.randrange(len(tenants)))
            else:
                draw.choice(tenants)["keys"] = []
            await world.write(text_of(tenants, style))
            assert world.watch.is_valid and world.rights() <= granted, tenants
            granted = world.rights() | {pair for pair in granted if pair[0] in IN_KEY_FILE}
        elif step < 0.25 and has_keys:
            keys = ("\n".join(IN_KEY_FILE) + "\n").encode()
            world.keys.take_file(draw.choice([keys[: draw.randrange(len(keys))], keys, "gone"]))
        else:
            ends = [at + 1 for at, char in enumerate(whole) if char == "\n"]
            end = draw.choice([draw.choice(ends), draw.randrange(len(whole))])
            await world.write(None if step > 0.95 else whole[:end])
        assert not world.rights() - granted, world.path.exists() and world.path.read_text()


@pytest.mark.parametrize("ending", ["...\n", "store: redis://host\n"])
async def test_the_last_restriction_can_be_deleted_by_a_file_that_is_whole(tmp_path, ending):
    start = text_of([entry("team")], False)
    world = World(tmp_path, f"{start}  models: [chat]\n", lambda _: {})
    await world.write(start)
    assert "three dots" in world.watch.note and ("sk-team", "embed") not in world.rights()
    await world.write(start + ending)
    assert not world.watch.note and ("sk-team", "embed") in world.rights()


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        ("sk-old-one\nsk-", ["sk-old-one"]),
        ("sk-old-one\nzz", ["sk-old-one"]),
        ("sk-old-one\nzz\n", ["sk-old-one", "zz"]),
        ("sk-new-one", ["sk-new-one"]),
        ("sk-old-one", ["sk-old-one"]),
        ("sk-old-one # zz", ["sk-old-one"]),
        ("//sk-old-one\n;sk-old-one\n//\n//0123456789abcdef\n", []),
    ],
)
def test_of_a_key_file_only_a_stump_is_left_out(tmp_path, text, keys):
    (file := tmp_path / "keys").write_text("sk-old-one\n0123456789abcdef\n")
    gate = Keys({"WARMGATE_API_KEYS_FILE": str(file)}, Poller)
    gate.take_file(text.encode())
    assert [word for word in text.split() if gate.caller_of(word)] == keys


async def test_a_key_in_two_places_is_refused_and_stays_so_once_revoked(rig, engine):
    gateway = await rig.gateway(engine, env={"WARMGATE_API_KEYS": "sk-a"}, tenants=[tenant("a")])
    for keys in (entry("a")["keys"], []):
        set_tenants(gateway, tenant("a", keys=keys))
        assert "twice" in (await gateway.get("/status.json", headers=as_("a"))).error["message"]
        assert await gateway.metric("revocations_stalled", cause="two_homes") == 1


def test_a_key_in_two_places_stops_the_start(launch):
    file = launch.file({"source": "m", "engine": "sim"}, tenants=[entry("a")])
    done = warmgate("serve", "-c", file, env={"WARMGATE_API_KEYS": "sk-a"})
    assert done.returncode and "Take it out of the environment" in done.output


async def test_a_key_file_that_is_lost_is_loud(rig, engine, tmp_path, caplog):
    (file := tmp_path / "keys").write_text("sk-a\n")
    gateway = await rig.gateway(engine, env={"WARMGATE_API_KEYS_FILE": str(file)})
    file.unlink()
    await until(lambda: gateway.metric("revocations_stalled", cause="key_file"))
    page = (await gateway.get("/status.json", headers=as_("a"))).body.decode()
    assert "stay valid" in page and "stay valid" in caplog.text


@pytest.mark.slow
def test_a_revocation_beside_a_typo_is_loud_until_it_holds(launch):
    (file := launch.folder / "w.yaml").write_text(text_of([entry("a", admin=True)], False))
    proxy = launch.proxy([launch.sim().url], "-c", file)
    stalled = b'warmgate_revocations_stalled{cause="file"} 1'
    file.write_text(text_of([entry("a", keys=[], priorty="low")], False))
    wait_for(lambda: stalled in http(f"{proxy.url}/metrics")[2])
    [warning] = json.loads(http(f"{proxy.url}/status.json", key="sk-a")[2])["warnings"]
    assert "revoked" in warning and "priorty" in warning and warning in proxy.output
    file.write_text(text_of([], False))
    wait_for(lambda: stalled not in http(f"{proxy.url}/metrics")[2])
    for key in ("sk-a", None):
        assert http(f"{proxy.url}/v1/chat/completions", chat(), key)[0] == 401


@pytest.mark.slow
def test_until_the_controller_has_spoken_nothing_is_served(launch):
    port, words = free_port(), ["--controller", f"127.0.0.1:{free_port()}"]
    launch.start(WARMGATE, "gateway", *words, "--port", port, env=TOKEN).wait_for_output("Trying")
    status, _, answer = http(f"http://127.0.0.1:{port}/v1/chat/completions", chat())
    assert status == 503 and b"not heard from its controller" in answer
