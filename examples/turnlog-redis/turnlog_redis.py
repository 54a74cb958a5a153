"""A turnlog driver for Redis: `turnlog.open("redis://HOST:PORT/DB#NAME")`. A database can hold many named stores.

A write is as durable as the server makes it. Run that with `appendonly yes`, `appendfsync always` and
`maxmemory-policy noeviction`.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import redis

from turnlog.backends import Blob, BlobStore, ConfigError

# Redis runs each script as one atomic step. KEYS are a sorted set of the keys, and hashes of their values and times.
STORE = """
local key, data, may_replace = ARGV[1], ARGV[2], ARGV[3] == '1'
if not may_replace and redis.call('HEXISTS', KEYS[2], key) == 1 then return 0 end
local now = redis.call('TIME')
redis.call('ZADD', KEYS[1], 0, key)
redis.call('HSET', KEYS[2], key, data)
redis.call('HSET', KEYS[3], key, string.format('%d.%06d', now[1], now[2]))
return 1
"""
LIST = r"""
local found = {}
for _, key in ipairs(redis.call('ZRANGEBYLEX', KEYS[1], '[' .. ARGV[1], '(' .. ARGV[1] .. '\255')) do
    found[#found + 1] = {key, redis.call('HSTRLEN', KEYS[2], key), redis.call('HGET', KEYS[3], key)}
end
return found
"""


class RedisBlobs(BlobStore):
    """One store's blobs. redis-py connects on first use, is safe in threads, and connects again after a fork."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        if unknown := options.keys() - {"password"}:
            raise ConfigError(f"redis:// has no option {min(unknown)!r}", hint="Its only option is 'password'")
        server, _, name = url.partition("#")
        try:
            self._client = redis.Redis.from_url(server, **options)
        except ValueError:  # Its message may quote a part of the password.
            raise ConfigError("a Redis location is redis://HOST:PORT/DB#NAME") from None
        self._names = [f"turnlog:{name}:{part}" for part in ("keys", "values", "times")]
        self._keys, self._values, self._times = self._names
        self._store = self._client.register_script(STORE)
        self._list = self._client.register_script(LIST)

    def get(self, key: str) -> bytes | None:
        return self._client.hget(self._values, key)

    def list(self, prefix: str) -> Iterator[Blob]:
        for key, size, modified in self._list(self._names, [prefix]):
            yield Blob(key.decode(), size, float(modified))

    def create(self, key: str, data: bytes) -> bool:
        return self._store(self._names, [key, data, 0]) == 1

    def put(self, key: str, data: bytes) -> None:
        self._store(self._names, [key, data, 1])

    def remove(self, keys: Sequence[str]) -> None:
        with self._client.pipeline(transaction=True) as pipeline:
            pipeline.zrem(self._keys, *keys).hdel(self._values, *keys).hdel(self._times, *keys).execute()

    def close(self) -> None:
        self._client.close()
