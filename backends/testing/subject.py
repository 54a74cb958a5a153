"""What the kit needs to know about the backend under test."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import Any

import pytest

from turnlog.backends.contract import Backend
from turnlog.backends.registry import open_backend


class Subject:
    """The settings and fixtures that all of the kit's classes share."""

    # True: a second writer is refused when it claims. False: there is no lock, and the loser's write is refused.
    locks = True
    # Whether a crash can leave part of a batch behind. `TornTailConformance` sets it.
    tears = False
    # Whether it may refuse to create an id that differs from an existing one only in case, as a folder does on Windows.
    ignores_case = False

    @pytest.fixture
    def location(self) -> str:
        """Where no store exists yet. For `BackendConformance`, other processes must be able to open it too."""
        raise NotImplementedError("give the test class a `location` fixture")

    @pytest.fixture
    def options(self) -> Mapping[str, Any]:
        """The store's options."""
        return {}

    @pytest.fixture
    def backend(self, location: str, options: Mapping[str, Any]) -> Iterator[Backend]:
        """The backend under test."""
        with closing(open_backend(location, options)) as backend:
            yield backend

    @pytest.fixture
    def other(self, location: str, options: Mapping[str, Any]) -> Iterator[Backend]:
        """The same store, opened a second time."""
        with closing(open_backend(location, options)) as backend:
            yield backend
