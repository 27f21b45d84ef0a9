"""What a model's tokens cost. A cost is a whole number of 10**-12, so that every sum is exact."""

from decimal import Decimal
from typing import Annotated, NamedTuple

from msgspec import Meta, Struct

UNITS = 10**12  # In one of the operator's currency.
_Amount = Annotated[float, Meta(ge=0, le=10**9)]


class Price(Struct, frozen=True):
    """For a million tokens, as the file has it."""

    prompt: _Amount = 0
    completion: _Amount = 0
    cached: _Amount | None = None  # The default is the prompt's.
    audio_hour: _Amount = 0


class Rates(NamedTuple):
    """For one token, and for one second."""

    prompt: int
    cached: int
    completion: int
    audio_second: int

    def cost(self, prompt: int, cached: int, completion: int, audio_seconds: int = 0) -> int:
        of_prompt = (prompt - cached) * self.prompt + cached * self.cached
        return of_prompt + completion * self.completion + audio_seconds * self.audio_second


def per_token(amount: float) -> Decimal:
    """By the digits that were typed, and not by the float's binary value."""
    return Decimal(repr(amount)) * (UNITS // 10**6)


def rates_of(price: Price) -> Rates:
    cached = price.prompt if price.cached is None else price.cached
    prompt, cached, completion = (
        int(per_token(a)) for a in (price.prompt, cached, price.completion)
    )
    return Rates(prompt, cached, completion, round(per_token(price.audio_hour) * 10**6 / 3600))


def as_money(cost: int) -> Decimal:
    """With no exponent, and no zeros at its end."""
    return Decimal(f"{cost // UNITS}.{cost % UNITS:012}".rstrip("0").rstrip("."))
