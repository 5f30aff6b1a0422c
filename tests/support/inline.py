"""Put the inline engine in Ray's place, with workers that a test can kill, hang or slow down."""

from rowmark._driver.engine import Died
from rowmark._engines.inline import InlineEngine
from rowmark._request import Request


class Killed(KeyboardInterrupt):
    """Raise this in fn to end its worker, as SIGKILL would."""


class Frozen(KeyboardInterrupt):
    """Raise this in fn to silence its worker, as native code that holds the GIL would."""


class Engine(InlineEngine):
    def __init__(self, room=1):
        super().__init__(room)
        self.started, self.deaths, self.current = 0, [], None

    def start(self, worker, spec):
        self.started += 1
        self.current = worker
        super().start(worker, spec)

    def step(self, number):
        self.current = number
        try:
            return super().step(number)
        except Killed:
            self.deaths.append(Died(number))
        except Frozen:
            pass
        del self.residents[number]
        return True

    def events(self, timeout):
        events = super().events(timeout)
        deaths, self.deaths = self.deaths, []
        return events + deaths


def install(monkeypatch, engine=None):
    engine = engine or Engine()
    monkeypatch.setattr(Request, "start_engine", lambda request: engine)
    return engine
