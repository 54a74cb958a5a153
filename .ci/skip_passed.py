"""A pytest plugin that leaves out the tests which passed in an earlier run, so that a second run adds only the rest.

TURNLOG_PASSED_TESTS names the file in which their ids are kept.
"""

import os
from pathlib import Path

PASSED = Path(os.environ["TURNLOG_PASSED_TESTS"])


def pytest_collection_modifyitems(config, items):
    os.environ.pop("PYTEST_PLUGINS", None)  # Some tests run pytest themselves.
    passed = set(PASSED.read_text().splitlines())
    config.hook.pytest_deselected(items=[item for item in items if item.nodeid in passed])
    items[:] = [item for item in items if item.nodeid not in passed]


def pytest_terminal_summary(terminalreporter):
    with PASSED.open("a") as file:
        file.writelines(f"{report.nodeid}\n" for report in terminalreporter.stats.get("passed", []))
