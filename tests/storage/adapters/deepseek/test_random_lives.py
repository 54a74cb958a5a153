"""Two homes and one store go through random days. No acknowledged turn is lost, and nothing erased comes back."""

import json
import os
import random
import re
from contextlib import ExitStack, contextmanager, suppress

import pytest

import turnlog
from tests.support.connected import Refusal, is_locked, wait_until, web_server
from tests.support.harness import needs_harness
from tests.support.scripted_model import ScriptedModel
from turnlog.adapters import deepseek
from turnlog.home import Home

WORD = re.compile(r"word\d+x")  # Each prompt is a word of its own.


class Killed(BaseException):
    pass


class Scripted:
    """A machine whose harness is turnlog's own writer. Its kill stops `connect` or `disconnect` at some rename."""

    def __init__(self, home, stack):
        self.home = home

    def say(self, session_id, word, project):
        with turnlog.open(self.home / "sessions") as store:
            with store.resume(session_id) if session_id else store.create(cwd=project) as writer, writer.turn() as turn:
                turn.user(word)
                turn.assistant("Noted.")
            return writer.id

    def stop(self):
        pass

    def shown(self):
        return ""

    def kill(self, world):
        was_connected = Home(self.home).is_connected
        with suppress(Killed), killed_at_rename(world.random.randrange(8)):
            deepseek.disconnect(self.home) if was_connected else deepseek.connect(world.location, self.home)
        if not was_connected and not Home(self.home).is_connected:  # It could not note what it had uploaded.
            world.connect(self)


class Web:
    """A machine with the harness's web server, which runs from its first turn until it is stopped or killed."""

    def __init__(self, home, stack):
        self.home, self._browser = home, None
        self._model, self._running = stack.enter_context(ScriptedModel()), stack.enter_context(ExitStack())

    def say(self, session_id, word, project):
        self._browser = self._browser or self._running.enter_context(web_server(self.home, self._model))
        if session_id:
            self._browser.say(session_id, word)
        else:
            session_id = self._browser.begin(project, word)
        assert word in json.dumps(self._model.requests[-1])
        return session_id

    def stop(self):
        self._running.close()
        self._browser = None

    def shown(self):
        """What the list shows, and what the model was sent since the last call."""
        requests, self._model.requests = self._model.requests, []
        return json.dumps([requests, self._browser and self._browser.sessions()])

    def kill(self, world):
        """Just after a prompt was accepted. Only a connected harness promises that it is stored by then."""
        world.require_connected(self)
        world.turn(self)
        if session_id := world.pick(self):
            with suppress(Refusal):
                self._browser.prompt(session_id, word := world.new_word())
                world.kept.add(word)
            self._browser.process.kill()
            self.stop()
            wait_until(lambda: not deepseek.status(self.home).is_running)


@contextmanager
def killed_at_rename(count):
    """From that rename on, none succeeds."""
    left = iter(range(count))

    def dying(rename):
        def call(*arguments, **keywords):
            if next(left, None) is None:
                raise Killed
            return rename(*arguments, **keywords)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("rename", "replace"):
            patch.setattr(os, name, dying(getattr(os, name)))
        yield


def words_in(location, ids=None):
    with turnlog.open(location) as store:
        there = [info.id for info in store.list() if ids is None or info.id in ids] if store.exists() else []
        return {word for each in there for event in store.events(each) for word in WORD.findall(event.line.decode())}


class World:
    def __init__(self, seed, root, machines):
        self.random, self.root, self.machines = random.Random(seed), root, machines
        self.location = root / "sessions.db"
        self.kept = set()  # The words of acknowledged turns that nobody has deleted or redacted.
        self.erased, self.redacted = set(), set()  # The words that have left the store, and those of them by `redact`.
        self.deleted = set()  # The ids that have.
        self.count = 0

    def new_word(self):
        self.count += 1
        return f"word{self.count}x"

    def pick(self, machine):
        with turnlog.open(machine.home / "sessions") as store:
            infos = sorted(store.list(), key=lambda info: info.header.created_at) if store.exists() else []
        return self.random.choice(infos).id if infos else None

    def folders(self, machine):
        home = Home(machine.home)
        return [home.folder_settings(folder) for folder in (home.folder, home.set_aside, home.deleted_folder)]

    def project(self):
        (project := self.root / self.random.choice("xy")).mkdir(exist_ok=True)
        return project

    def wait_for_idle(self, machine):
        if not Home(machine.home).is_connected:
            machine.stop()  # By itself the harness never lets go.
        with turnlog.open(machine.home / "sessions") as store:
            wait_until(lambda: not store.exists() or not any(is_locked(store, info.id) for info in store.list()))

    def turn(self, machine):
        word = self.new_word()
        machine.say(self.pick(machine) if self.random.random() < 0.7 else None, word, self.project())
        self.kept.add(word)

    def connect(self, machine):
        if not Home(machine.home).is_connected:
            machine.stop()
            for each in self.machines:
                self.wait_for_idle(each)
        switch = deepseek.connect(self.location, machine.home, keep_both=True)
        if not switch.ok:  # A session went on here while it was redacted in the store. Follow the advice.
            assert all("redact" in each.reason for each in switch.report.failures), switch.report.failures
            with turnlog.open(machine.home / "sessions") as folder:
                assert turnlog.redact(folder, self.redacted).ok
            switch = deepseek.connect(self.location, machine.home, keep_both=True)
        assert switch.ok, switch.report.failures

    def disconnect(self, machine):
        machine.stop()
        with ExitStack() as stack:
            if is_away := (self.random.random() < 0.25 and not any(isinstance(each, Web) for each in self.machines)):
                with suppress(FileNotFoundError):
                    stack.callback(self.location.rename(self.root / "away").rename, self.location)
            switch = deepseek.disconnect(machine.home, force=is_away)
        assert switch.ok, switch.report.failures
        if not is_away and switch.changed:
            assert not words_in(machine.home / "sessions") & self.erased

    def require_connected(self, machine):
        if not Home(machine.home).is_connected:
            self.connect(machine)

    def rm(self, machine):
        self.require_connected(machine)
        if session_id := self.pick(machine):
            self.wait_for_idle(machine)
            named = [words_in(each, [session_id]) for each in (self.location, *self.folders(machine))]
            with turnlog.open(machine.home) as store:
                assert turnlog.delete(store, [session_id]).ok
            self.deleted.add(session_id)
            self.kept -= set().union(*named)
            self.erased |= named[0] - words_in(self.location)  # A fork keeps what it has inherited.
            assert not any(words_in(each, [session_id]) for each in self.folders(machine))

    def redact(self, machine):
        self.require_connected(machine)
        if words := sorted(words_in(self.location)):
            self.wait_for_idle(machine)
            word = self.random.choice(words)
            with turnlog.open(machine.home) as store:
                assert turnlog.redact(store, [word]).ok
            self.kept.discard(word)
            self.erased.add(word)
            self.redacted.add(word)
            assert not any(word in words_in(each) for each in self.folders(machine))

    def mv(self, machine):
        if session_id := self.pick(machine):
            self.wait_for_idle(machine)
            with turnlog.open(machine.home / "sessions") as store:
                store.move(session_id, self.project())

    def kill(self, machine):
        machine.kill(self)

    def step(self, action, machine):
        before = set(self.erased)
        print(action.__name__, machine.home.name)
        action(machine)
        in_store = words_in(self.location)
        assert not in_store & self.erased
        with turnlog.open(self.location) as store:
            assert not store.exists() or not self.deleted & {info.id for info in store.list()}
        for each in self.machines:
            shown = set(WORD.findall(each.shown()))
            assert not Home(each.home).is_connected or not shown & (before if action == self.turn else self.erased)
        if not any(isinstance(each, Web) and not Home(each.home).is_connected for each in self.machines):
            in_homes = [words_in(folder) for each in self.machines for folder in self.folders(each)]
            assert self.kept <= in_store.union(*in_homes)

    def live(self, actions):
        for action in (self.turn, self.connect):
            self.step(action, self.machines[0])
        self.step(self.connect, self.machines[1])
        for action in actions:
            self.step(action, self.random.choice(self.machines))
        for machine in self.machines:
            self.step(self.connect, machine)
        # Only a turn that went on with a session which had been deleted elsewhere may be outside the store.
        spared = [words_in(folder, self.deleted) for each in self.machines for folder in self.folders(each)]
        assert self.kept <= words_in(self.location).union(*spared)
        for machine in self.machines:
            machine.stop()
        with turnlog.open(self.location) as store:
            assert turnlog.verify(store).ok


def live(seed, root, kind, rounds):
    with ExitStack() as stack:
        world = World(seed, root, [kind(root / name, stack) for name in ("desktop", "laptop")])
        day = [*[world.turn] * 4, world.connect, *[world.disconnect] * 2, world.rm, world.redact, world.mv, world.kill]
        actions = day * rounds
        world.random.shuffle(actions)
        world.live(actions)
    return world


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(int(os.environ.get("TURNLOG_TEST_HISTORIES", 4))))
def test_with_turnlogs_own_writer(seed, tmp_path):
    assert live(seed, tmp_path, Scripted, rounds=5).erased


@pytest.mark.slow
@needs_harness
@pytest.mark.parametrize("seed", range(int(os.environ.get("TURNLOG_TEST_HISTORIES", 1))))
def test_with_the_web_server(seed, tmp_path):
    assert live(seed, tmp_path, Web, rounds=1).erased
