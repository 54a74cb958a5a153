"""An old message cites each of its chunks, often thousands in a row. Compared as text, they need not be parsed."""

import re

_KEY = b',"sourceEventSeqs":['
_ROW_END = b'],"surfaceOp":"append"}\n'
_SEQ = re.compile(rb"[0-9]{1,15}")
_LAST_DIGITS = b"".join(b",%03d" % number for number in range(1000))


def with_citations_as_range(line: bytes) -> bytes:
    """The same row with `[[first,last]]` in place of a list of consecutive seqs, if it ends as the harness ends one."""
    if not line.endswith(_ROW_END):
        return line
    start, end = line.rfind(b"[") + 1, len(line) - len(_ROW_END)
    first_seq, last_seq = _SEQ.match(line, start), _SEQ.fullmatch(line, line.rfind(b",", 0, end) + 1, end)
    if not (line.endswith(_KEY, 0, start) and first_seq and last_seq):
        return line
    first, last = int(first_seq[0]), int(last_seq[0])
    if not 0 < last - first < end - start or line[start:end] != _consecutive(first, last + 1):
        return line
    return b"%s[%d,%d]%s" % (line[:start], first, last, _ROW_END)


def _consecutive(start: int, stop: int) -> bytes:
    """These numbers with commas between them. Each thousand shares its leading digits, which makes it one `replace`."""
    parts = [b",%d" % number for number in range(start, min(stop, 1000))]
    for thousand in range(max(start // 1000, 1), (stop + 999) // 1000):
        first, end = max(start - thousand * 1000, 0), stop - thousand * 1000
        parts.append(_LAST_DIGITS[4 * first : 4 * end].replace(b",", b",%d" % thousand))
    return b"".join(parts)[1:]
