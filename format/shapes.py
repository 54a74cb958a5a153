"""The vocabulary in which payload rules are written down as tables.

A shape is a function that returns if a value fits and raises `Violation` if it does not.

The harness extends the current format without a new version number. So a closed list (`one_of`, `exactly`, `only`,
`so_far`) raises `Unlisted` for an unknown value of the right type, and `refusal` never calls that log corrupt.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

from turnlog.format.errors import REPAIR_HINT, CorruptLogError, TurnlogError, UnsupportedFormatError
from turnlog.format.jsontext import quote
from turnlog.format.limits import MAX_SAFE_INTEGER


class Violation(Exception):
    """A rule of the format is broken. Whoever catches it knows the row, and which public error that makes it."""

    def __init__(self, rule: str, hint: str | None = None) -> None:
        super().__init__(rule)
        self.rule = rule
        self.hint = hint  # For the public error, if there is better advice than to run `turnlog repair`.
        self.path: list[str] = []

    def __str__(self) -> str:
        return f"{''.join(reversed(self.path)).removeprefix('.')} {self.rule}".lstrip()


class NotUnderstood(Violation):
    """The log may be sound, but holds something whose meaning this build does not know."""


class Unlisted(Violation):
    """A value of the right type is outside a closed list, which a later release may have extended."""

    cause: str
    advice: str

    @property
    def finding(self) -> str:
        """The violation, and who may have written such a thing."""
        return f"{self}, so {self.cause}"


class Newer(Unlisted):
    """Only a newer harness leaves this trace, so repair leaves the log alone."""

    cause = "it was written by a newer harness"
    advice = "Upgrade turnlog"


class NewerOrFaulty(Unlisted):
    """A faulty plugin or importer leaves the same trace, so repair may mend it."""

    cause = "either a newer harness or a faulty plugin wrote it"
    advice = f"Upgrade turnlog. If no newer harness has had this session, {REPAIR_HINT}"


def refusal(violation: Violation, subject: str, verdict: str, *, is_current: bool) -> TurnlogError:
    """The public error for a violation in a stored log. `verdict` says what `subject` is if this is damage.

    `is_current` says that the log is stored in the current version, which is the only one that still grows.
    """
    if isinstance(violation, NotUnderstood):
        return UnsupportedFormatError(f"{subject} cannot be read: {violation}", hint=violation.hint)
    if isinstance(violation, Unlisted) and is_current:
        return UnsupportedFormatError(f"{subject} cannot be read: {violation.finding}", hint=violation.advice)
    return CorruptLogError(f"{subject} {verdict}: {violation}", hint=REPAIR_HINT)


class Scope:
    """What a shape may know besides its value."""

    def __init__(self, departures: set[str] | None = None) -> None:
        self.seq = 0
        # What was let through although the harness would refuse it, each as a short phrase.
        self.departures = set() if departures is None else departures


Shape = Callable[[Any, Scope], None]
# A rule across the members of an object that already has its shape: a test, and what it demands in words.
Relation = tuple[Callable[[Any], object], str]


def require(condition: object, rule: str) -> None:
    if not condition:
        raise Violation(rule)


def mismatch(value: Any, expected: str, kind: type[Violation] = Violation) -> Violation:
    return kind(f"is {quote(value)}, not {expected}")


def is_count(value: Any) -> bool:
    return type(value) is int and 0 <= value <= MAX_SAFE_INTEGER


def is_text(value: Any) -> bool:
    return type(value) is str and value != ""


def member(value: Any, *keys: str) -> Any:
    """The value at a path of keys, or None if anything on the way is missing or no object."""
    for key in keys:
        if type(value) is not dict:
            return None
        value = value.get(key)
    return value


def objects_in(value: Any) -> list[dict[str, Any]]:
    """The objects of an array, for rules that are silent about anything else."""
    return [item for item in value if type(item) is dict] if type(value) is list else []


def satisfying(test: Callable[[Any], object], expected: str) -> Shape:
    def check(value: Any, scope: Scope) -> None:
        if not test(value):
            raise mismatch(value, expected)

    return check


def integer(least: int = -MAX_SAFE_INTEGER, most: int = MAX_SAFE_INTEGER) -> Shape:
    def check(value: Any, scope: Scope) -> None:
        if type(value) is not int or not least <= value <= most:
            raise mismatch(value, f"an integer from {least} to {'2^53-1' if most == MAX_SAFE_INTEGER else most}")

    return check


def number(test: Callable[[float], bool], expected: str) -> Shape:
    return satisfying(lambda value: type(value) in (int, float) and abs(value) < math.inf and test(value), expected)


def one_of(*choices: str | int | bool) -> Shape:
    """A closed list of values, which only a newer harness extends."""
    return _closed_list(choices, Newer)


def only(choice: str | bool, *, retired: str | None = None) -> Shape:
    """The one value allowed so far, which plugins get wrong too. The `retired` one is plainly wrong."""
    return _closed_list((choice,), NewerOrFaulty, retired)


def so_far(holds: Callable[[Any], object], demand: str) -> Shape:
    """A limit that a later release may lift, and that plugins overstep too."""

    def check(value: Any, scope: Scope) -> None:
        if not holds(value):
            raise NewerOrFaulty(demand)

    return check


def _closed_list(choices: tuple[str | int | bool, ...], unlisted: type[Unlisted], retired: str | None = None) -> Shape:
    kind, expected = type(choices[0]), " or ".join(map(repr, choices))

    def check(value: Any, scope: Scope) -> None:
        if type(value) is not kind or value not in choices:
            raise mismatch(value, expected, unlisted if type(value) is kind and value != retired else Violation)

    return check


def _of_type(kind: type, expected: str) -> Shape:
    def check(value: Any, scope: Scope) -> None:
        if type(value) is not kind:
            raise mismatch(value, expected)

    return check


def _anything(value: Any, scope: Scope) -> None:
    pass


def _text(value: Any, scope: Scope) -> None:
    if type(value) is not str or not value:
        raise mismatch(value, "a non-empty string")


def _earlier(value: Any, scope: Scope) -> None:
    if type(value) is not int or not 0 <= value < scope.seq:
        raise mismatch(value, "the seq of an earlier event")


ANY: Shape = _anything
TEXT: Shape = _text
EARLIER: Shape = _earlier
STRING = _of_type(str, "a string")
BOOLEAN = _of_type(bool, "a boolean")
OBJECT = _of_type(dict, "an object")
ARRAY = _of_type(list, "an array")
TRUE = only(True)
COUNT = integer(0)
POSITIVE = integer(1)


def nullable(shape: Shape) -> Shape:
    return lambda value, scope: None if value is None else shape(value, scope)


def all_of(*shapes: Shape) -> Shape:
    def check(value: Any, scope: Scope) -> None:
        for shape in shapes:
            shape(value, scope)

    return check


def when(test: Callable[[Any], object], shape: Shape) -> Shape:
    return lambda value, scope: shape(value, scope) if test(value) else None


def array(item: Shape, *, least: int = 0, most: float = math.inf) -> Shape:
    def check(value: Any, scope: Scope) -> None:
        if type(value) is not list:
            raise mismatch(value, "an array")
        if not least <= len(value) <= most:
            raise Violation(f"has {len(value)} members, not {'' if least == most else 'at least '}{least}")
        for index, each in enumerate(value):
            try:
                item(each, scope)
            except Violation as violation:
                violation.path.append(f"[{index}]")
                raise

    return check


SEQS = all_of(array(EARLIER), satisfying(lambda seqs: len(set(seqs)) == len(seqs), "free of repeats"))
SOME_SEQS = all_of(SEQS, array(ANY, least=1))


def having(members: Mapping[str, Shape], *relations: Relation) -> Shape:
    """An object with these members, and any others. A key that ends in `?` is optional."""
    return _object(members, relations, None)


def listed(members: Mapping[str, Shape], *relations: Relation) -> Shape:
    """The same, where the harness allows no others. Carrying them along loses nothing, so we only take note."""
    return _object(members, relations, lambda key, scope: scope.departures.add("a payload member outside its list"))


def exactly(members: Mapping[str, Shape], *relations: Relation) -> Shape:
    """An object with a closed list of members, which only a newer harness extends."""

    def refuse(key: str, scope: Scope) -> None:
        raise Newer(f"has the unknown member {quote(key)}")

    return _object(members, relations, refuse)


def _object(
    members: Mapping[str, Shape], relations: tuple[Relation, ...], on_other: Callable[[str, Scope], None] | None
) -> Shape:
    required = {key: shape for key, shape in members.items() if not key.endswith("?")}
    optional = [(key.removesuffix("?"), shape) for key, shape in members.items() if key.endswith("?")]
    known = {key.removesuffix("?") for key in members}
    # Most members are a word or a small number. Those are recognised in place, which takes half the time of a call.
    words = [key for key, shape in required.items() if shape in (TEXT, STRING, ANY)]
    numbers = [key for key, shape in required.items() if shape in (COUNT, POSITIVE)]
    others = [(key, shape) for key, shape in required.items() if key not in words + numbers]
    required_count = len(required)

    def check(value: Any, scope: Scope) -> None:
        if type(value) is not dict:
            raise mismatch(value, "an object")
        known_count = required_count
        try:
            for key in words:
                each = value[key]
                if type(each) is not str or not each:
                    required[key](each, scope)
            for key in numbers:
                each = value[key]
                if type(each) is not int or not 0 < each < 1_000_000_000:
                    required[key](each, scope)
            for key, shape in others:
                shape(value[key], scope)
            for key, shape in optional:
                if key in value:
                    known_count += 1
                    shape(value[key], scope)
        except (KeyError, Violation) as error:
            if missing := required.keys() - value.keys():
                raise Violation(f"lacks {', '.join(sorted(missing))}") from None
            if isinstance(error, Violation):
                error.path.append(f".{key}")
            raise
        if on_other and len(value) > known_count:
            on_other(next(key for key in value if key not in known), scope)
        for holds, demand in relations:
            if not holds(value):
                raise Violation(demand)

    return check


def tagged(key: str, variants: Mapping[str, Mapping[str, Shape] | Shape], otherwise: Shape | None = None) -> Shape:
    """An object whose shape depends on the text under `key`. A variant is a shape, or the members for `listed`."""
    shapes = {tag: v if callable(v) else listed({key: ANY, **v}) for tag, v in variants.items()}
    tag_shape = having({key: TEXT if otherwise else one_of(*variants)})

    def check(value: Any, scope: Scope) -> None:
        try:
            shape = shapes[value[key]]
        except (KeyError, TypeError):
            tag_shape(value, scope)
            shape = otherwise or ANY
        shape(value, scope)

    return check


def departure(phrase: str) -> Shape:
    """Lets anything through, noting that the harness would not."""
    return lambda value, scope: scope.departures.add(phrase)


def check_data(shape: Shape, data: Any, scope: Scope) -> None:
    try:
        shape(data, scope)
    except Violation as violation:
        violation.path.append(".data")
        raise
