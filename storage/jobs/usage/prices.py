"""What an answer cost, from the list prices that come with the library `genai-prices`. Nothing is fetched."""

from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache

from turnlog.conversation.build import UNKNOWN
from turnlog.format.errors import ConfigError
from turnlog.jobs.usage.answers import GivenAnswer

# These two name the protocol that an answer came in, which many vendors speak. Then the model's name says more.
_PROTOCOLS = ("openai", "anthropic", UNKNOWN)


def load_prices() -> Callable[[GivenAnswer], int | None]:
    """A function that gives an answer's price in billionths of a US dollar, or None if its model is not known."""
    try:
        from genai_prices import Usage, data, data_snapshot, types
    except ImportError:
        raise ConfigError("costs need the extra `prices`", hint="pip install 'turnlog[prices]'") from None
    # The library's own snapshot would be one from the network, if the application has switched that on.
    prices = data_snapshot.DataSnapshot(providers=data.providers, from_auto_update=False)

    @cache
    def find(provider: str, model: str) -> tuple[types.Provider, types.ModelInfo] | None:
        for provider_id in (None, provider) if provider in _PROTOCOLS else (provider, None):
            with suppress(LookupError):
                return prices.find_provider_model(model, None, provider_id, None)
        return None

    def price(answer: GivenAnswer) -> int | None:
        if answer.counts is None or (found := find(answer.provider, answer.model)) is None:
            return None
        uncached, output, read, written, _ = answer.counts
        used = Usage(  # Its input includes what was read from a cache or written to one.
            input_tokens=uncached + read + written,
            cache_read_tokens=read,
            cache_write_tokens=written,
            output_tokens=output,
        )
        try:
            time = datetime.fromtimestamp(answer.time / 1000, UTC)  # Prices change, and some by the hour of the day.
            return round(found[1].calc_price(used, found[0], genai_request_timestamp=time).total_price * 10**9)
        except (ValueError, ArithmeticError, OSError):
            return None

    return price
