"""A compiled graph that serves several callers at once."""

import asyncio
from concurrent.futures import Future
from typing import Self

from refrt.serving.closing import shut
from refrt.serving.runner import Runner
from refrt.session.session import InferenceSession
from refrt.webnn.ports import Inputs, Outputs, Ports
from refrt.webnn.resources import Resource


class Program(Resource):
    """A compiled graph behind a pool of slots, with the queue of a `refrt.serving.Runner`."""

    _kind = "program"

    def __init__(self, session: InferenceSession, ports: Ports, pool_size: int, owner: Resource | None) -> None:
        self._ports = ports
        self._runner = Runner(session, pool_size)
        super().__init__(owner)

    @property
    def pool_size(self) -> int:
        """The number of slots: how many runs may compute at a time."""
        return self._runner.pool_size

    @property
    def peak_concurrency(self) -> int:
        """The most runs that ever held a slot at once."""
        return self._runner.peak_concurrency

    def run(self, inputs: Inputs) -> Outputs:
        """The outputs by name, from the inputs by name. The call waits while all slots are taken."""
        self._require_open()
        return self._ports.results(inputs, self._runner.run(self._ports.feeds(inputs)))

    async def run_async(self, inputs: Inputs) -> Outputs:
        """`run`, for asyncio. Cancelling the task cancels the run."""
        self._require_open()
        return self._ports.results(inputs, await self._runner.run_async(self._ports.feeds(inputs)))

    async def close_async(self) -> None:
        """`close`, for asyncio."""
        await asyncio.to_thread(self.close)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close_async()

    def _release(self) -> None:
        self._runner.close()


def shut_program(program: Program) -> "Future[None]":
    """Begin to release it, without waiting."""
    return shut(program._runner)
