"""The entry points of repair: `mend` finds a log's faults and mends them, and `salvage` saves its sound beginning."""

from collections.abc import Iterable, Sequence
from itertools import takewhile

import msgspec
from msgspec.structs import replace

from turnlog.format import jsontext
from turnlog.format.header import Header
from turnlog.format.repairs import bookkeeping, calls, citations, messages, replacements, streams, turns, updates
from turnlog.format.repairs.branches import Branch, seqs
from turnlog.format.repairs.converting import Conversion
from turnlog.format.repairs.fault import Fault
from turnlog.format.repairs.loading import arrange, load
from turnlog.format.repairs.log import GAP, MESSAGES, Item, Log, Options
from turnlog.format.repairs.newer import Signs
from turnlog.format.repairs.renumbering import renumber
from turnlog.format.rows import END_SEED

# Each fork holds all that came before it, so their number bounds the work.
MOST_FORKS = 16

RULES = (
    # What each replacement hides, before anything moves.
    replacements.find_hidden,
    # Single rows.
    messages.unknown_types,
    messages.gathered_results,
    messages.result_wrappers,
    messages.content_blocks,
    messages.private_blocks,
    messages.missing_streams,
    messages.message_ids,
    messages.fixed_sources,
    messages.sources,
    messages.flat_replay_states,
    # Where rows belong.
    turns.idle_pruning,
    turns.restarted_turns,
    turns.turns_and_steps,
    citations.chunk_citations,
    calls.tool_calls,
    streams.abandoned_streams,
    # What rows say about each other.
    citations.other_citations,
    replacements.rewrite_spans,
    messages.unwrap_results,
    updates.stranded_updates,
    bookkeeping.retry_chains,
    bookkeeping.dispatch_ids,
    bookkeeping.compactions,
    bookkeeping.stray_checkpoints,
    bookkeeping.titles,
    bookkeeping.catalog,
    bookkeeping.deliveries,
    bookkeeping.inbox,
    bookkeeping.request_tools,
    bookkeeping.fork_boundary,
)


class Mended(msgspec.Struct, frozen=True):
    """A log's faults, and the log as repair would store it."""

    header: Header  # Of the current version, still with the stored log's id.
    lines: list[bytes]  # Of use only if every fault has an action.
    faults: list[Fault]
    forks: "tuple[Mended, ...]" = ()  # What other writers added.
    private_types: Sequence[str] = ()  # Of the blocks that it still has and that only their plugin can send.

    @property
    def obstacles(self) -> list[Fault]:
        """The faults that have no safe repair."""
        return [fault for fault in self.faults if fault.action is None]


class Salvage(msgspec.Struct, frozen=True):
    """The part of a log before its first obstacle, and in words what comes after."""

    beginning: Mended
    left_behind: str


def mend(header: Header, blocks: Iterable[bytes], options: Options) -> Mended:
    """Find every fault of a log, given as blocks of whole rows, and mend those that have a safe repair."""
    branches = load(header, blocks)
    signs = Signs(header, branches, options)
    if signs.obstacle:  # By our rules, whatever else is new in the log would look like damage.
        return Mended(header, [], [signs.obstacle])
    faults = list(branches.faults)
    forks: list[Mended] = []
    for branch, first, is_kept in branches.others():
        problem = f"two processes wrote {seqs(first, branch.end)}"
        if not is_kept:
            faults.append(Fault("two-writers", first, problem, "drop the branch that adds nothing real"))
        elif len(forks) == MOST_FORKS:
            faults.append(Fault("two-writers", first, f"the log branches more than the limit of {MOST_FORKS} times"))
            break
        else:
            faults.append(
                Fault("two-writers", first, problem, "keep the branch with the last message, and make this one a fork")
            )
            forks.append(fork := _as_fork(header, branch, first, options))
            faults += [
                replace(fault, problem=f"on the other branch, {fault.problem}")
                for fault in fork.faults
                if fault.seq is None or fault.seq >= first
            ]
    main = _apply_rules(header, branches.main.path(), options)
    # The inherited part may be among what could not be read.
    faults += [fault for fault in main.faults if fault.seq is not None or not branches.is_cut_short]
    if all(fault.action for fault in faults):  # Otherwise what the forks inherit has been reported.
        faults += [fault for fork in forks for fault in fork.obstacles]
    return replace(main, faults=_in_order(map(signs.with_assumption, faults)), forks=tuple(forks))


def salvage(header: Header, blocks: Iterable[bytes], options: Options) -> Salvage | None:
    """The events before the first fault that has no repair, mended. None if there is no message among them."""
    branches = load(header, blocks)
    if Signs(header, branches, options).obstacle:
        return None
    options = replace(options, children=(), is_offshoot=True)
    path = branches.main.path()
    path = list(takewhile(lambda item: item.kind != GAP and (branches.tie is None or item.seq < branches.tie), path))
    for _ in range(3):  # Cutting a log can bring out a fault that the rest had excused.
        if not any(item.kind in MESSAGES for item in path):
            break
        end = path[-1].seq + path[-1].count
        if header.declared_cut is None:
            header = replace(header, is_seeded=header.is_seeded and any(item.is_cut for item in path))
        else:
            header = replace(header, declared_cut=min(header.declared_cut, end))
        mended = _apply_rules(header, _copies(path), options)
        if not mended.obstacles:
            stored = [item for branch in branches.all for item in branch.items if item.kind != GAP]
            return Salvage(mended, _left_behind(stored, path, branches.is_cut_short))
        end = min(fault.seq or 0 for fault in mended.obstacles)
        path = [item for item in path if item.seq < end]
    return None


def _in_order(faults: Iterable[Fault]) -> list[Fault]:
    return sorted(dict.fromkeys(faults), key=lambda fault: -1 if fault.seq is None else fault.seq)


def _apply_rules(header: Header, path: list[Item], options: Options) -> Mended:
    log = Log(header, arrange(path, header.declared_cut), options)
    for rule in RULES:
        rule(log)
    renumber(log)
    conversion = Conversion(log)
    conversion.run()
    return Mended(conversion.header, conversion.lines, log.faults, (), conversion.send_check.private_types())


def _as_fork(header: Header, branch: Branch, first: int, options: Options) -> Mended:
    """The branch as a session that inherits the events before `first`."""
    path = _copies(branch.path())
    header = replace(header, parent_session=header.id, is_seeded=True)
    if header.version < 2:
        header = replace(header, declared_cut=first)
    else:
        place = next(place for place, item in enumerate(path) if item.seq + item.count > first or item.seq == first)
        row = {"type": END_SEED, "seq": None, "time": path[place].row["time"], "data": {"inherited": True}}
        path.insert(place, Item(END_SEED, -2, first, row))
    return _apply_rules(header, path, replace(options, children=(), is_offshoot=True))


def _copies(path: list[Item]) -> list[Item]:
    """Copy the items, since rules change rows in place."""
    return [replace(item, row=jsontext.loads(jsontext.dumps(item.row))) for item in path]


def _left_behind(stored: list[Item], kept: list[Item], is_cut_short: bool) -> str:
    events = sum(item.count for item in stored) - sum(item.count for item in kept)
    count = sum(item.kind in MESSAGES for item in stored) - sum(item.kind in MESSAGES for item in kept)
    parts = [f"{events} readable events, {count} of them messages"] if events or not is_cut_short else []
    parts += ["all from the damaged bytes on"] if is_cut_short else []
    return f"{' and '.join(parts)}, after seq {kept[-1].seq + kept[-1].count - 1}"
