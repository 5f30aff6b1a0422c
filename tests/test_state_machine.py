"""Interleave replays, zombie workers, rival drivers and repairs, as Hypothesis picks."""

import os
import shutil
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import jobs
import plain
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

import rowmark
from rowmark._log import Log
from rowmark._rowsets import EMPTY
from rowmark._step import Model, Step, Stopped

ROWS = 48
WANTED = jobs.expected(jobs.mixed, ROWS)
pick = st.integers(0, 7)
current = threading.local()


class Died(Exception):
    pass


class PausedDriver(plain.PlainEngine):
    """A real run in a thread, which waits while the test plays its workers."""

    def __init__(self, run):
        self.parked, self.resumed, self.context, self.killed = (
            threading.Event(),
            threading.Event(),
            None,
            False,
        )

        def main():
            current.driver = self
            try:
                return run()
            finally:
                self.parked.set()

        pool = ThreadPoolExecutor(1)
        self.result = pool.submit(main)
        pool.shutdown(wait=False)
        self.parked.wait()

    def execute(self, *context):
        self.context = context
        self.parked.set()
        self.resumed.wait()
        if self.killed:
            context[0].committer.checkpoint.log.in_doubt = True  # The dead write no stop entry.
            raise Died
        super().execute(*context)

    def end(self, killed):
        self.killed = killed
        self.resumed.set()
        # A paused driver may lose to a rival, find damage, or have seen too many workers die.
        with suppress(Died, rowmark.SupersededError, rowmark.WorkerCrashError):
            return self.result.result()


class ShakyLink(plain.DirectLink):
    """Loses its worker at one commit, and may give it an outdated view of the finished rows."""

    def __init__(self, coordinator, commits, outdated, in_transit):
        super().__init__(coordinator)
        self.commits, self.outdated, self.in_transit = commits, outdated, in_transit

    def ask(self, verb, *args):
        if verb == "finished" and self.outdated:
            return EMPTY
        if verb == "commit":
            self.commits -= 1
            self.in_transit.append((self.coordinator, args))  # It may also arrive later, or twice.
            if self.commits < 0:
                raise Died
        return super().ask(verb, *args)


class Job(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder, self.drivers, self.in_transit = Path(tempfile.mkdtemp()), [], []
        self.output = self.folder / "out"

    @initialize(id_column=st.sampled_from([None, "n", "name"]))
    def begin(self, id_column):
        jobs.write_input(self.folder / "in", ROWS)
        self.config = jobs.config(id_column=id_column, commit_interval_s=0)
        self.start_a_driver()

    def run(self):
        source = self.folder / "in"
        return rowmark.run(source, jobs.mixed, self.output, config=self.config, batch_size=12)

    @rule()
    def start_a_driver(self):
        driver = PausedDriver(self.run)
        if driver.context:
            self.drivers.append(driver)
        else:
            driver.result.result()

    @precondition(lambda self: self.drivers)
    @rule(driver=pick, split=pick, size=st.integers(1, 12), commits=pick, outdated=st.booleans())
    def attempt_a_block(self, driver, split, size, commits, outdated):
        coordinator, work, splits = self.drivers[driver % len(self.drivers)].context
        work, ticket = replace(work, batch_size=size), split % len(splits)
        link = ShakyLink(coordinator, commits, outdated, self.in_transit)
        model = Model(work)
        model.ready = True  # Loaded before a rival cleared this run's marker.
        with suppress(Died, Stopped, rowmark.SupersededError):
            Step(work, model, link, str(ticket)).run(splits[ticket])
            link.tell("end", str(ticket))

    @precondition(lambda self: self.in_transit)
    @rule(indexes=st.lists(st.integers(1, 8), min_size=1, max_size=3))
    def deliver_late_receipts(self, indexes):
        chosen = [self.in_transit[-index % len(self.in_transit)] for index in indexes]
        coordinator = chosen[0][0]
        if any(driver.context[0] is coordinator for driver in self.drivers):
            with suppress(rowmark.SupersededError):
                coordinator.handle([("commit", args) for c, args in chosen if c is coordinator])

    @precondition(lambda self: self.drivers)
    @rule(driver=pick, killed=st.booleans())
    def end_a_driver(self, driver, killed):
        if self.drivers.pop(driver % len(self.drivers)).end(killed):
            assert jobs.visible(self.output) == WANTED, "promise 1"

    @rule(index=pick, pattern=st.sampled_from(["*.parquet", "_rowmark/log/*", "_rowmark/rows/*"]))
    def damage_and_repair(self, index, pattern):
        if files := sorted(self.output.glob(pattern), key=os.path.getmtime):
            files[index % len(files)].write_bytes(b"torn")
            rowmark.repair(self.output)

    @invariant()
    def no_row_shows_twice(self):
        assert not jobs.visible(self.output) - WANTED, "promise 2"

    def teardown(self):
        try:
            if hasattr(self, "config"):
                PausedDriver(self.run).end(killed=False)
                while self.drivers:
                    self.drivers.pop().end(killed=False)
                assert (jobs.visible(self.output), rowmark.verify(self.output)) == (WANTED, [])
        finally:
            for driver in self.drivers:
                driver.killed = True
                driver.resumed.set()
            shutil.rmtree(self.folder, ignore_errors=True)


@pytest.fixture
def explore(monkeypatch):
    plain.install(monkeypatch, lambda *arguments: current.driver)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    limits = settings(
        max_examples=150,
        stateful_step_count=25,
        phases=[Phase.generate],
        report_multiple_bugs=False,
    )
    return lambda: run_state_machine_as_test(Job, settings=limits)


def test_every_interleaving_keeps_the_promises(explore):
    explore()


def test_the_machine_notices_a_missing_fence(explore, monkeypatch):
    append = Log.append

    def append_past_rivals(self, kind, **fields):
        while kind == "commit":
            try:
                return append(self, kind, **fields)
            except rowmark.SupersededError:
                self.length += 1
        return append(self, kind, **fields)

    monkeypatch.setattr(Log, "append", append_past_rivals)
    with pytest.raises((AssertionError, rowmark.DamageError)):
        explore()
