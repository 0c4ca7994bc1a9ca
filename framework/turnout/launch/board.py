"""Messages between ranks that go through the rendezvous store, and so pass while a collective is stuck."""

import json
import os
import time
from itertools import count
from typing import Any

import torch.distributed as dist

from turnout.base.collective import on_first_rank
from turnout.base.errors import RunError
from turnout.base.hardware import World

_POLL_SECONDS = 0.05


class Board:
    """All ranks make one together. One thread of each then uses it."""

    def __init__(self, world: World) -> None:
        self._world, self._rounds = world, count()
        group = dist.group.WORLD
        store = dist.HashStore() if group is None else group.get_group_store()
        self._store = dist.PrefixStore(f"turnout/board/{on_first_rank(lambda: os.urandom(8).hex())}", store)

    def post_alarm(self, alarm: Any) -> None:
        """Leave a JSON value for all ranks, unless one has been left before."""
        self._store.compare_set("alarm", "", json.dumps(alarm))

    def alarm(self) -> Any:
        return json.loads(self._store.get("alarm")) if self._store.check(["alarm"]) else None

    def roll_call(self, answer: Any, seconds: float) -> list[Any]:
        """Each rank's answer. Raises `RunError`, naming the ranks that give none in time."""
        name, deadline = f"call-{next(self._rounds)}", time.monotonic() + seconds
        keys = [f"{name}/{rank}" for rank in range(self._world.size)]
        self._store.set(keys[self._world.rank], json.dumps(answer))
        answered = self._store.add(name, 1)
        while answered < len(keys):
            if time.monotonic() > deadline and (
                silent := [r for r, k in enumerate(keys) if not self._store.check([k])]
            ):
                others = f" and {len(silent) - 1} more do" if len(silent) > 1 else " does"
                raise RunError(f"rank {silent[0]}{others} not answer")
            time.sleep(_POLL_SECONDS)
            answered = self._store.add(name, 0)
        return [json.loads(value) for value in self._store.multi_get(keys)]
