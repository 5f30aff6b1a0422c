"""An engine without Ray, so that thousands of schedules run in seconds."""

from concurrent.futures import Executor, Future

from rowmark import RowmarkError, _driver, _run
from rowmark._coordinator import Stop
from rowmark._step import Model, Step, Stopped


class Inline(Executor):
    def __init__(self, threads=None):
        pass

    def submit(self, call, *args):
        future = Future()
        future.set_result(call(*args))
        return future


class DirectLink:
    def __init__(self, coordinator):
        self.coordinator = coordinator

    def ask(self, verb, *args):
        [answer] = self.coordinator.handle([(verb, args)])
        if isinstance(answer, Stop):
            raise Stopped
        return answer

    def tell(self, verb, *args):
        self.coordinator.handle([(verb, args)])
        return bool(self.coordinator.error)


class PlainEngine:
    def __init__(self, *arguments):
        pass

    def workers(self):
        return 1

    def map(self, call, items):
        return map(call, items)

    def execute(self, coordinator, work, splits):
        link, model = DirectLink(coordinator), Model(work)
        for ticket, split in enumerate(splits):
            try:
                Step(work, model, link, str(ticket)).run(split)
                link.tell("end", str(ticket))
            except Stopped:
                break
            except RowmarkError as error:
                coordinator.stop(error)
        if coordinator.error:
            raise coordinator.error


def install(monkeypatch, engine=PlainEngine):
    monkeypatch.setattr(_run, "start_engine", engine)
    monkeypatch.setattr(_driver, "ThreadPoolExecutor", Inline)
