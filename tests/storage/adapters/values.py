"""Values that the SDKs' own stores keep, though a row of a log cannot hold most of them as they are."""


def nested(levels):
    value = []
    for _ in range(levels - 1):
        value = [value]
    return value


UNUSUAL = {
    "numbers": [2**53, -(10**30), float("nan"), float("-inf"), 1e308],
    "text": {"\udc00": "\ud83d \0 \u2028", "json": "{}"},
    "keys": {1: "one", None: "none", "a": (1, 2)},
    "nesting": nested(800),
}
