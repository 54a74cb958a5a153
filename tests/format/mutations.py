"""Changes to a log's structure that leave each line JSON. Most break one rule, and some break none."""

import json
from copy import deepcopy

from tests.format.logs import GONE

# No floats with a whole value and no integers past 2^53: JavaScript reads those differently, and we do not follow it.
VALUES = (GONE, None, True, False, 0, 1, -1, 1.5, 2**53 - 1, "", "x", " x", "\ud800", [], [None], [{}], {}, {"x": 1})


def places(value, path=()):
    """The path and the value of everything inside a value."""
    for key, each in value.items() if type(value) is dict else enumerate(value) if type(value) is list else ():
        yield (*path, key), each
        yield from places(each, (*path, key))


def set_at(rows, path, value):
    *keys, last = path
    for key in keys:
        rows = rows[key]
    if value is GONE:
        del rows[last]
    else:
        rows[last] = deepcopy(value)


def renumber(log):
    seq = 0
    for row in log.rows:
        if type(row) is dict:
            row["seq0" if "seq0" in row else "seq"] = seq
            gaps = row["data"].get("dt") if "seq0" in row and type(row.get("data")) is dict else None
            seq += len(gaps) if type(gaps) is list else 0
        seq += 1
    log.seq = seq


def mutate(log, random):
    """Make one change in place."""
    found = [(path, value) for path, value in places(log.rows) if len(path) > 1 and path[1] not in ("seq", "seq0")]
    path, old = random.choice(found)
    rows, at, other = log.rows, path[0], random.randrange(len(log.rows))
    match random.randrange(10):
        case 0 | 1:
            set_at(rows, path, random.choice(VALUES))
        case 2:  # Another id, kind or reference, which makes sense elsewhere.
            set_at(rows, path, random.choice([value for where, value in found if where[-1] == path[-1]]))
        case 3:
            path, old = random.choice(
                [place for place in found if type(place[1]) is int and place[0][-1] != "time"] or found
            )
            set_at(rows, path, old + random.choice((-2, -1, 1, 2)) if type(old) is int and old < 2**52 else 0)
        case 4:
            holder = random.choice([rows[at], *(value for _, value in places(rows[at]) if type(value) is dict)])
            key, value = random.choice([(where[-1], value) for where, value in found if type(where[-1]) is str])
            holder[random.choice((key, key, "extra", "\udc00"))] = deepcopy(value)
        case 5:
            rows.insert(other, rows.pop(at))
            renumber(log)
        case 6:
            rows.insert(random.choice((at, other)), deepcopy(rows[at]))
            renumber(log)
        case 7 if len(rows) > 1:
            del rows[at]
            renumber(log)
        case 8:
            seqs = sorted(random.sample(range(max(at, 2)), 2))
            rows[at] |= log.replacing(*random.choice((seqs, seqs[1:], seqs[::-1])))
            rows[at]["sourceEventSeqs"] = random.choice((rows[at]["sourceEventSeqs"], [seqs], [[0, seqs[1]]]))
        case _ if log.version < 2:
            log.header["seedLength"] = random.randrange(log.seq + 2)
        case _:
            log.header["isSeeded"] = True
            rows.insert(at, {"type": "session/end-seed", "seq": 0, "time": 1, "data": {"inherited": True}})
            renumber(log)


def respelled(log):
    """The same log with its keys in another order and with spaces, which no fast path recognises."""
    return b"".join(json.dumps(value, sort_keys=True).encode() + b"\n" for value in [log.header, *log.rows])
