"""Carry messages between the workers and the coordinator, which lives in the driver."""

import asyncio
import os
import pickle
from contextlib import suppress
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rowmark._coordinator import Stop
from rowmark._step import Stopped


def open_mailbox() -> Any:
    """Start the actor. It holds no state of value: if it dies, Ray restarts it and resends."""

    class Mailbox:  # A local class travels by value, so its process needn't import Arrow.
        def __init__(self) -> None:
            self.inbox: list[tuple[bytes | None, bytes]] = []
            self.waiting: dict[bytes, asyncio.Future[bytes]] = {}
            self.arrived, self.stopping = asyncio.Event(), False
            self.last_word: bytes | None = None

        async def ask(self, message: bytes) -> bytes:
            if self.last_word:
                return self.last_word
            key = os.urandom(8)
            answer = self.waiting[key] = asyncio.get_running_loop().create_future()
            self.inbox.append((key, message))
            self.arrived.set()
            return bytes(await answer)

        async def tell(self, message: bytes) -> bool:
            self.inbox.append((None, message))
            return self.stopping

        async def exchange(self, answers: dict[bytes, bytes], stopping: bool, wait: float) -> Any:
            self.stopping = stopping
            for key in answers.keys() & self.waiting.keys():
                self.waiting.pop(key).set_result(answers[key])
            with suppress(TimeoutError):
                await asyncio.wait_for(self.arrived.wait(), wait)
            self.arrived.clear()
            messages, self.inbox = self.inbox, []
            return messages

        async def wake(self) -> None:
            self.arrived.set()

        async def close(self, last_word: bytes) -> None:
            self.last_word = last_word
            await self.exchange(dict.fromkeys(self.waiting, last_word), True, 0)

    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
    actor: Any = ray.remote(Mailbox)
    return actor.options(
        num_cpus=0,
        max_restarts=-1,
        max_task_retries=-1,
        max_concurrency=100_000,
        scheduling_strategy=here,
    ).remote()


class RayLink:
    def __init__(self, mailbox: Any) -> None:
        self._mailbox = mailbox

    def ask(self, verb: str, *args: Any) -> Any:
        answer = pickle.loads(self._send(self._mailbox.ask, verb, args))
        if isinstance(answer, Stop):
            raise Stopped
        return answer

    def tell(self, verb: str, *args: Any) -> bool:
        return bool(self._send(self._mailbox.tell, verb, args))

    def _send(self, method: Any, verb: str, args: tuple[Any, ...]) -> Any:
        try:
            return ray.get(method.remote(pickle.dumps((verb, args))))
        except ray.exceptions.ActorDiedError:
            raise Stopped from None
