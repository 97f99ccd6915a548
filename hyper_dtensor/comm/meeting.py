"""Exchanges a few bytes among processes through the store, and leaves no keys behind."""

from __future__ import annotations

import torch.distributed as dist

from hyper_dtensor._compat.groups import digest
from hyper_dtensor.comm.attendance import PATIENCE, Attendance, lost_store, until
from hyper_dtensor.comm.source import user_line


def exchange(
    attendance: Attendance,
    ranks: tuple[int, ...],
    what: str,
    data: bytes,
    seconds: float,
    topic: str = "",
) -> list[bytes]:
    """A rank's nth call with these `ranks` and this `topic` meets the others' nth."""
    store, series = attendance.store, digest((topic, sorted(ranks)))
    number = attendance.count(series)
    keys, done = [f"{series}/{number}/{rank}" for rank in ranks], f"{series}/{number}/done"

    def all_here() -> bool:
        return store.check(keys)

    try:
        store.set(keys[ranks.index(attendance.rank)], data)
        if not until(all_here, min(PATIENCE, seconds)):
            with attendance.waiting(series, number, ranks, what) as turn:
                if not until(all_here, seconds - PATIENCE) and (error := attendance.error(turn)):
                    store.add(done, 1)  # a latecomer need not wait for us
                    raise error
        found = store.multi_get(keys)
        store.add(done, 1)
        # The lowest rank leaves last, because it may be the one that serves the store.
        if attendance.rank == min(ranks) and until(
            lambda: store.add(done, 0) == len(ranks), seconds
        ):
            for key in (*keys, done):
                store.delete_key(key)
    except dist.DistError as cause:
        raise lost_store(what, user_line()) from cause
    return found
