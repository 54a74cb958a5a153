"""Print what pyproject.toml requires, one requirement a line, for `pip install -r` or `-c`."""

import argparse
import re
import tomllib
from pathlib import Path

PROJECT = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]


def pinned_to_floor(requirement: str) -> str:
    """`psycopg[binary]>=3.2` becomes `psycopg==3.2`, since pip takes no extras in a constraint."""
    match = re.fullmatch(r"([\w.-]+)(?:\[[\w,-]+\])?>=([\w.]+)", requirement)
    if match is None:
        raise SystemExit(f"{requirement!r} in pyproject.toml needs a floor, written NAME>=VERSION")
    return f"{match[1]}=={match[2]}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("extras", nargs="*", help="add the requirements of these extras")
    parser.add_argument("--floors", action="store_true", help="pin each to the oldest version that it allows")
    arguments = parser.parse_args()
    requirements = list(PROJECT["dependencies"])
    for extra in arguments.extras:
        requirements += PROJECT["optional-dependencies"][extra]
    print(*(map(pinned_to_floor, requirements) if arguments.floors else requirements), sep="\n")
