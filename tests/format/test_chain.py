"""The chain refuses to be built, or to run, in any way that could give a wrong session."""

import json

import msgspec
import pytest

import turnlog
from tests.format.logs import Log, restore
from tests.format.repairs.logs import Log as MadeLog
from tests.format.repairs.logs import lines
from turnlog.format.chain import Chain
from turnlog.format.codec import Codec
from turnlog.format.header import Header, inspect_header
from turnlog.format.step import Step, StepContext
from turnlog.format.v4.codec import V4Codec


def codec(version, **members):
    return type("MadeCodec", (Codec,), {"version": version} | members)


def step(source, target=None, **members):
    target = source + 1 if target is None else target
    passing = {"convert": lambda self, row: [row | {"data": [*row["data"], target]}], "finish": lambda self: []}
    return type(
        "MadeStep", (Step,), {"name": f"up-from-{source}", "source": source, "target": target} | passing | members
    )


def migrate(chain, version, **members):
    header = Header(version=version, id="s", created_at=0, **members)
    return list(chain.migrate(header, [{"type": "x", "seq": 0, "data": []}], StepContext(version)))


CODECS = [codec(0), codec(1), codec(2)]


def test_steps_run_by_version_from_the_stored_one():
    chain = Chain(CODECS, [step(1), step(0)], 2)
    assert [migrate(chain, version)[0]["data"] for version in range(3)] == [[1, 2], [2], []]


@pytest.mark.parametrize(
    ("codecs", "steps", "fault"),
    [
        (CODECS, [step(0)], "from v1 is missing"),
        (CODECS, [step(0), step(1), step(1, name="again")], "from v1 is doubled"),
        (CODECS, [step(0, 2), step(1)], "not between adjacent"),
        (CODECS, [step(0), step(1, 0)], "not between adjacent"),
        (CODECS, [step(0, name="up"), step(1, name="up")], "two steps are named up"),
        (CODECS, [step(0), step(1), step(2)], "beyond the current version"),
        (CODECS[::2], [step(0), step(1)], "exactly one codec"),
        ([*CODECS, codec(1)], [step(0), step(1)], "exactly one codec"),
        ([*CODECS, codec(3)], [step(0), step(1)], "exactly one codec"),
    ],
)
def test_a_chain_without_exactly_one_way_up_cannot_be_built(codecs, steps, fault):
    with pytest.raises(ValueError, match=fault):
        Chain(codecs, steps, 2)


@pytest.mark.parametrize("wrong", [{"version": 2}, {"version": 1, "declared_cut": 3}])
def test_a_step_must_give_a_header_of_its_target(wrong):
    convert = classmethod(lambda cls, header: msgspec.structs.replace(header, **wrong))
    with pytest.raises(turnlog.UnsupportedFormatError, match=r"up-from-0 refuses .* no v1 header"):
        migrate(Chain(CODECS, [step(0, convert_header=convert), step(1)], 2), 0)


def test_a_step_must_end_on_the_cut_that_it_declared():
    chain = Chain([codec(0, declares_cut=True), codec(1, declares_cut=True)], [step(0)], 1)
    assert migrate(chain, 0, is_seeded=True, declared_cut=0)
    with pytest.raises(turnlog.UnsupportedFormatError, match="ends at 0, not at 1 as declared"):
        migrate(chain, 0, is_seeded=True, declared_cut=1)


@pytest.mark.parametrize(("version", "reason"), [(0, "v0.*no upgrade path.*v2"), (3, "v3.*up to v2.*newer harness")])
def test_a_version_outside_the_chain_is_refused_with_its_direction(version, reason):
    with pytest.raises(turnlog.UnsupportedFormatError, match=reason):
        migrate(Chain(CODECS[1:], [step(1)], 2), version)


def test_the_last_step_does_not_start_without_evidence():
    assert restore(Log(3), children=[])["events"] == []
    with pytest.raises(turnlog.UnsupportedFormatError, match=r"v3-to-v4 refuses .* needs evidence"):
        restore(Log(3), children=None)


def test_evidence_is_needed_only_by_logs_that_pass_a_step_which_declares_it():
    chain = Chain([*CODECS, codec(3)], [step(0), step(1, needs_children=True), step(2)], 3)
    assert [chain.needs_children(version) for version in (0, 1, 2, 3, 4, None)] == [True, True, *[False] * 4]
    assert migrate(chain, 2)
    with pytest.raises(turnlog.UnsupportedFormatError, match=r"up-from-1 refuses .* needs evidence"):
        migrate(chain, 0)


@pytest.mark.parametrize("version", range(5))
def test_advice_is_the_hint_of_a_refusal_and_no_part_of_its_finding(version):
    log = Log(version)
    log.add("acme/x", {})
    with pytest.raises(turnlog.UnsupportedFormatError) as refusal:
        restore(log)
    assert "--ignore-type" in refusal.value.hint and "turnlog" not in refusal.value.finding


def test_a_codec_gives_whole_rows_once_its_version_is_old(monkeypatch):
    monkeypatch.setattr("turnlog.format.v4.codec.CURRENT_VERSION", 5)
    header, *rows = lines(MadeLog(4).exchange("q", "a long answer").rows())
    decoded = V4Codec(inspect_header(header).require()).rows(rows)
    assert [row for row, _ in decoded] == [json.loads(row) for row in rows]


def test_only_the_current_version_is_encoded():
    with pytest.raises(ValueError, match="only format v4"):
        Header(version=3, id="s", created_at=0).to_line()
