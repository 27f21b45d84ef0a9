"""Checks bearer tokens of an OpenID Connect issuer. It is imported only if the file names one."""

import asyncio
import contextlib
import logging
import math
import time
from typing import Any, NamedTuple

import aiohttp
import jwt
import orjson

from ...routing.protocol.hosts import is_private_way
from ...routing.protocol.tenants import OidcSettings
from ..errors import Refusal, unavailable, wrong_key
from ..upstream.pool import describe_failure

# With a shared secret's algorithm, the issuer's public key would be enough to sign a token.
_ALGORITHMS = frozenset(
    [f"{kind}S{bits}" for kind in "RPE" for bits in (256, 384, 512)] + ["EdDSA"]
)
_REFRESH_SECONDS = 300.0
_LEAST_PAUSE_SECONDS = 5.0  # Between two fetches, however many unknown keys are asked for.
_TIMEOUT_SECONDS = 3.0
_CLOCK_SKEW_SECONDS = 60
_MOST_BYTES = 2**20

log = logging.getLogger(__name__)


class Identity(NamedTuple):
    subject: str
    groups: frozenset[str]
    expires: float
    key: bytes  # The issuer's entry for the key that signed it.


class Issuer:
    def __init__(self, settings: OidcSettings, session: aiohttp.ClientSession) -> None:
        self.settings = settings
        self.keys: dict[bytes, dict[str, Any]] = {}  # By their text.
        self.problem = ""
        self._session = session
        self._fetching = asyncio.Lock()
        self._fetched_at = -math.inf

    async def keep_fresh(self) -> None:
        while True:
            await self._refresh()
            await asyncio.sleep(_LEAST_PAUSE_SECONDS if self.problem else _REFRESH_SECONDS)

    async def identify(self, token: str) -> Identity:
        try:
            header = jwt.get_unverified_header(token)
            if header.get("alg") not in list(_ALGORITHMS):
                raise jwt.InvalidAlgorithmError("It is not signed with a public key's algorithm")
            if not self._candidates(header):
                await self._refresh()
            return self._verify(token, header)
        except (jwt.PyJWTError, ValueError, TypeError, OverflowError) as error:
            raise wrong_key(f"The token is not accepted: {str(error)[:100]}") from None

    def _candidates(self, header: dict[str, Any]) -> list[bytes]:
        return [
            text
            for text, key in self.keys.items()
            if header.get("kid") in (None, key.get("kid"))
            and key.get("alg") in (None, header["alg"])
        ]

    def _verify(self, token: str, header: dict[str, Any]) -> Identity:
        for text in (candidates := self._candidates(header)):
            with contextlib.suppress(jwt.InvalidSignatureError, jwt.InvalidKeyError):
                claims = jwt.decode(
                    token,
                    jwt.PyJWK(self.keys[text], header["alg"]),
                    [header["alg"]],
                    {"require": ["exp", "iss", "aud", "sub"]},
                    audience=self.settings.audience,
                    issuer=self.settings.issuer,
                    leeway=_CLOCK_SKEW_SECONDS,
                )
                groups = _groups(claims, self.settings.claim)
                return Identity(claims["sub"], groups, float(claims["exp"]), text)
        if self.problem and not candidates:
            raise self._away()
        raise jwt.InvalidSignatureError("No key of the issuer has signed it")

    def _away(self) -> Refusal:
        message = "The issuer of this token cannot be reached, so its key is not known. Try again."
        return unavailable("not_ready", message)

    async def _refresh(self) -> None:
        async with self._fetching:
            if time.monotonic() < self._fetched_at + _LEAST_PAUSE_SECONDS:
                return
            self._fetched_at = time.monotonic()
            try:
                self.keys, problem = await self._fetch(), ""
            except (aiohttp.ClientError, OSError) as error:
                problem = describe_failure(error)[0]
            except (ValueError, KeyError, TypeError, AttributeError) as error:
                problem = f"gives no keys that can be used ({str(error)[:200]})"
            kept = "Tokens of the keys that it gave before go on working."
            problem = problem and f"The OIDC issuer {self.settings.issuer} {problem}. {kept}"
            if problem and problem != self.problem:
                log.warning("%s", problem)
            self.problem = problem

    async def _fetch(self) -> dict[bytes, dict[str, Any]]:
        issuer = self.settings.issuer
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            about = await self._get(f"{issuer.rstrip('/')}/.well-known/openid-configuration")
            if about["issuer"] != issuer:
                raise ValueError(f"it calls itself {about['issuer']}. Write that as `oidc.issuer`")
            if not is_private_way(about["jwks_uri"]):
                raise ValueError("its jwks_uri is not an https:// URL")
            keys = (await self._get(about["jwks_uri"]))["keys"]
        signing = [key for key in keys if key.get("use", "sig") == "sig" and key["kty"] != "oct"]
        return {orjson.dumps(key, option=orjson.OPT_SORT_KEYS): key for key in signing}

    async def _get(self, url: str) -> Any:
        async with self._session.get(url, allow_redirects=False) as reply:
            if reply.status != 200:
                raise ValueError(f"{url} answers {reply.status}")
            try:
                await reply.content.readexactly(_MOST_BYTES)
            except asyncio.IncompleteReadError as whole:
                return orjson.loads(whole.partial)
        raise ValueError(f"{url} is too long")


def _groups(claims: dict[str, Any], name: str) -> frozenset[str]:
    """Some issuers nest them, as in `realm_access.roles`, and some give a single one as text."""
    found: Any = claims
    for step in [name] if name in claims else name.split("."):
        found = found.get(step) if isinstance(found, dict) else None
    return frozenset(
        one for one in (found if isinstance(found, list) else [found]) if type(one) is str
    )
