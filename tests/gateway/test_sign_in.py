"""Keys that expire, and tokens of an OIDC issuer."""

import asyncio
import time

import pytest
from cryptography.hazmat.primitives.asymmetric import rsa

from tests.support.outside import Issuer
from tests.support.tenants import as_, entry, set_tenants, tenant
from tests.support.waiting import until
from warmgate.gateway.tenants import oidc
from warmgate.routing.protocol.tenants import OidcSettings, expiry_warnings

TENANTS = [tenant("ops", groups=["ops"]), tenant("eng", groups=["eng", "ops"])]


@pytest.fixture
async def issuer(rig):
    return await Issuer().start(rig.stack)


@pytest.fixture
async def gateway(rig, engine, issuer):
    sections = {"oidc": OidcSettings(issuer.url, "warmgate")}
    return await rig.gateway(engine, tenants=TENANTS, sections=sections)


async def status(gateway, token):
    return (await gateway.post(headers={"Authorization": f"Bearer {token}"})).status


async def test_a_token_is_of_the_first_tenant_that_has_one_of_its_groups(gateway, issuer):
    sign_in = gateway.inner.keys.sign_in
    callers = [await sign_in.caller_of(issuer.token(groups=g)) for g in (["eng", "ops"], "eng")]
    assert [(one.tenant.name, one.subject) for one in callers] == [("ops", "ada"), ("eng", "ada")]
    assert await status(gateway, issuer.token(groups=["sales", {"eng": 1}])) == 403
    assert await status(gateway, token := issuer.token()) == 200
    set_tenants(gateway, tenant("ops", groups=["ops"]))
    assert await status(gateway, token) == 403


@pytest.mark.parametrize(
    "fault",
    [
        {"aud": "another"},
        {"iss": "https://another.example"},
        {"exp": 1},
        {"exp": None},
        {"exp": "soon"},
        {"sub": None},
        {"nbf": 2**33},
        {"algorithm": "HS256", "key": "a shared secret of some thirty-two bytes"},
        {"algorithm": "none", "key": ""},
        {"key": rsa.generate_private_key(65537, 2048)},
        {"kid": "unknown"},
    ],
    ids=lambda fault: next(iter(fault)),
)
async def test_a_wrong_token_is_refused(gateway, engine, issuer, fault):
    assert await status(gateway, issuer.token(**fault)) == await status(gateway, "a.b.c") == 401
    assert not engine.seen


async def test_a_token_that_was_seen_is_not_verified_again_and_still_expires(
    gateway, issuer, monkeypatch
):
    assert await status(gateway, token := issuer.token()) == 200
    monkeypatch.delattr(oidc.jwt, "decode")
    assert await status(gateway, token) == 200
    later = time.time() + 3601
    monkeypatch.setattr(time, "time", lambda: later)
    assert await status(gateway, token) == 401


async def test_unknown_keys_do_not_flood_the_issuer(gateway, issuer):
    await asyncio.gather(*(status(gateway, issuer.token(kid=str(n))) for n in range(30)))
    assert issuer.fetches <= 2


async def test_keys_rotate_and_known_ones_outlast_the_issuer(gateway, issuer, monkeypatch):
    monkeypatch.setattr(oidc, "_LEAST_PAUSE_SECONDS", 0)
    assert await status(gateway, old := issuer.token()) == 200
    issuer.rotate()
    assert [await status(gateway, one) for one in (issuer.token(), old)] == [200, 401]
    issuer.is_away = True
    assert await status(gateway, issuer.token(kid="three")) == 503
    assert await status(gateway, issuer.token(sub="grace")) == 200
    await until(lambda: any(issuer.url in text for text in gateway.inner.overview.warnings))


async def test_a_key_works_through_its_last_day(rig, engine, monkeypatch):
    key = {"name": "temp", "hash": entry("a")["keys"][0], "expires": "2099-03-31"}
    gateway, midnight = (
        await rig.gateway(engine, tenants=[a := tenant("a", keys=[key])]),
        4078684800,
    )
    for now, wanted in ((midnight - 1, 200), (midnight, 401)):
        monkeypatch.setattr(time, "time", lambda now=now: now)
        assert (await gateway.post(headers=as_("a"))).status == wanted
    warned = [list(expiry_warnings([a], midnight - days * 86400)) for days in (16, 15, 0)]
    assert not warned[0] and "temp of a expires on 2099-03-31" in warned[1][0]
    assert "expired" in warned[2][0]
