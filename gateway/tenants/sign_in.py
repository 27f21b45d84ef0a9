"""Tells by a token of the company's issuer which tenant a caller is."""

import asyncio
import time
from typing import TYPE_CHECKING

import aiohttp

from ...routing.protocol.tenants import OidcSettings, Tenant
from ..errors import Refusal, wrong_key
from .caller import Caller

if TYPE_CHECKING:
    from .oidc import Issuer

_REMEMBERED = 4096  # Tokens, of up to a header's size each.


class SignIn:
    def __init__(self) -> None:
        self._issuer: Issuer | None = None
        self._refreshing: asyncio.Task[None] | None = None
        self._tenants: tuple[Tenant, ...] = ()
        self._seen: dict[str, tuple[Caller, bytes]] = {}  # With the key that signed each.

    @property
    def warnings(self) -> list[str]:
        return [self._issuer.problem] if self._issuer and self._issuer.problem else []

    def follow(
        self,
        settings: OidcSettings | None,
        tenants: tuple[Tenant, ...],
        session: aiohttp.ClientSession,
    ) -> None:
        if tenants != self._tenants:
            self._tenants, self._seen = tenants, {}
        if settings != (self._issuer.settings if self._issuer else None):
            self.close()
            if settings:
                from .oidc import Issuer

                self._issuer = Issuer(settings, session)
                self._refreshing = asyncio.create_task(self._issuer.keep_fresh())

    def close(self) -> None:
        if self._refreshing:
            self._refreshing.cancel()
        self._issuer, self._seen = None, {}

    async def caller_of(self, token: str) -> Caller | None:
        """None if it is no token at all."""
        if not (issuer := self._issuer):
            return None
        caller, key = self._seen.get(token, (None, b""))
        if not (caller and key in issuer.keys):
            if token.count(".") != 2:
                return None
            identity = await issuer.identify(token)
            if issuer is not self._issuer:
                return await self.caller_of(token)
            tenant = next(
                (t for t in self._tenants if not identity.groups.isdisjoint(t.groups)), None
            )
            if tenant is None:
                claim = issuer.settings.claim
                message = f"The token is valid, but no tenant has any of its `{claim}`."
                raise Refusal(403, "no_tenant", message)
            caller = Caller(tenant, "oidc", identity.subject, identity.expires)
            if len(self._seen) >= _REMEMBERED:
                del self._seen[next(iter(self._seen))]
            self._seen[token] = caller, identity.key
        if time.time() >= caller.until:
            raise wrong_key("The token has expired")
        return caller
