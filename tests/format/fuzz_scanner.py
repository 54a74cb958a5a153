"""Fuzzes the compiled module under AddressSanitizer and UndefinedBehaviorSanitizer. Needs Linux and GCC.

    python -m tests.format.fuzz_scanner [--seconds 600] [--seed 0]

It builds a copy of the module with the sanitizers, gives it spoilt rows, and holds each answer against Python's parser.
The exit status is 0 if nothing was found. The same seed gives the same inputs.
"""

import argparse
import importlib.util
import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from io import BytesIO
from itertools import accumulate, pairwise
from pathlib import Path
from random import Random

from tests.format import spoiling
from turnlog.format import jsontext
from turnlog.format.codec import parse_line
from turnlog.format.header import inspect_header
from turnlog.format.limits import MAX_NESTING
from turnlog.format.rows import Run, expand
from turnlog.format.v0.codec import V0Codec
from turnlog.format.v4.codec import NOTABLE
from turnlog.format.v4.payloads import MISPLACED_BLOCKS

CHECKOUT = Path(__file__).resolve().parents[2]
AS_V4 = {"abridge_unless": NOTABLE}
CODEC = V0Codec(inspect_header(bytes(spoiling.Log(0))).require())


def check_claims(scan, block, **options):
    """Scan the block, and assert that all the module says of it is true. Returns how many lines it found usual."""
    lines = BytesIO(block)
    usual = 0
    for line, text, joined in scan(block, MAX_NESTING, **options):
        if joined:
            check_joined([lines.readline() for _ in range(joined[2])], text, joined)
            usual += joined[2]
            continue
        assert line == lines.readline()
        if text is not None:
            row, shorter = parse_line(line), parse_line(text)
            assert type(row) is dict and line.endswith(b"}\n")
            if text != line:
                check_shortened(row, shorter, options)
            usual += 1
    assert not lines.read()
    return usual


def check_shortened(row, shorter, options):
    if options.get("abridge_unless"):
        assert row["type"] == "assistant/message"
        if type(stream := row["data"]["stream"]) is list:
            assert not any(map(names_a_misplaced_block, stream))
            row["data"]["stream"] = []
    elif not jsontext.equal(row["sourceEventSeqs"], shorter["sourceEventSeqs"]):
        assert options["join"]
        shorter["sourceEventSeqs"] = expand(shorter["sourceEventSeqs"])
    assert jsontext.equal(row, shorter)


def names_a_misplaced_block(value):
    return any(map(names_a_misplaced_block, value.values())) if type(value) is dict else value in MISPLACED_BLOCKS


def check_joined(lines, text, joined):
    gaps, tokens, _, count, last_time = joined
    runs = [CODEC.check(parse_line(line)) for line in lines]
    assert all(type(run) is Run for run in runs)
    first = parse_line(lines[0])
    key = "args" if "args" in first["data"] else "texts"
    assert parse_line(text) == first | {"data": first["data"] | {"dt": [], key: []}}
    assert len({(run.turn, run.step, *map(run.record.get, ("type", "index", "id", "name"))) for run in runs}) == 1
    assert [run.seq for run in runs] + [runs[0].seq + count] == [*accumulate([runs[0].seq, *(r.count for r in runs)])]
    times = [time for run in runs for time in accumulate(run.record["dt"], initial=run.record["time0"])]
    assert gaps == jsontext.dumps([later - earlier for earlier, later in pairwise(times)])
    assert tokens == jsontext.dumps([token for run in runs for token in run.record[key]])
    assert last_time == times[-1]


def inputs(seed):
    """Blocks of a few neighbouring rows, spoilt up to three times, each with the options to scan it by. Endless."""
    random = Random(seed)
    golden = [spoiling.golden(version) for version in (0, 4)]
    while True:
        old = spoiling.streamed(random)
        for log in (old, spoiling.upgraded(old), random.choice(golden)):
            lines = [spoiling.line(row) for row in log.rows]
            for _ in range(100):
                start = random.randrange(len(lines))
                block = b"".join(lines[start : start + random.randint(1, 4)])
                for _ in range(random.randrange(4)):
                    block = spoiling.spoil(block, random)
                as_old = {"join": True, "cut": random.randrange(-1, 40)}
                yield block, random.choice([as_old if log.version < 4 else AS_V4] * 8 + [as_old, {}])


def fuzz(library, seconds, seed):
    spec = importlib.util.spec_from_file_location("_scanner", library)
    scanner = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(scanner)
    lines = usual = 0
    reported = 0
    for number, (block, options) in enumerate(inputs(seed), 1):
        try:
            usual += check_claims(scanner.Scan, block, **options)
        except Exception as error:
            error.add_note(f"input {number}: {options} {block!r}")
            raise
        lines += block.count(b"\n")
        if (spent := time.process_time()) > min(reported + 30, seconds):
            print(f"{spent:.0f} s: nothing found in {number:,} blocks of {lines:,} lines, {usual:,} usual", flush=True)
            reported += 30
            if spent > seconds:
                return


def build_and_fuzz(arguments):
    with tempfile.TemporaryDirectory() as folder:
        library = f"{folder}/_scanner.abi3.so"
        flags = ["-O1", "-g", "-shared", "-fPIC", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
        flags += ["-DPy_LIMITED_API=0x030B0000", "-I", sysconfig.get_path("include")]
        subprocess.run(["gcc", *flags, CHECKOUT / "format" / "_scanner.c", "-o", library], check=True)
        environment = os.environ | {
            "LD_PRELOAD": subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip(),
            "PYTHONMALLOC": "malloc",  # Python's own allocator would hide an overrun from the sanitizer.
            "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",  # Python does not free everything at exit.
            "TURNLOG_PURE_PYTHON": "1",  # The inputs are made without the module that is under test.
        }
        command = [sys.executable, "-m", __spec__.name, *arguments, "--library", library]
        return subprocess.run(command, cwd=CHECKOUT, env=environment).returncode


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seconds", type=float, default=600, help="processor time to spend (default: 600)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--library", help=argparse.SUPPRESS)  # Given to the process that runs under the sanitizers.
    given = parser.parse_args()
    sys.exit(fuzz(given.library, given.seconds, given.seed) if given.library else build_and_fuzz(sys.argv[1:]))
