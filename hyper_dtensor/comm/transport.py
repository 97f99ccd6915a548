"""Starts collectives on a torch process group, and explains the waits that fail."""

from __future__ import annotations

import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from hyper_dtensor._compat import groups
from hyper_dtensor.comm import captures, store_gather
from hyper_dtensor.comm.backends import Backend
from hyper_dtensor.comm.desync import PATIENCE, CallRecord, DesyncDetector
from hyper_dtensor.comm.reduction import fold, joined
from hyper_dtensor.comm.shutdown import abandon
from hyper_dtensor.comm.user_frames import user_line
from hyper_dtensor.comm.watchdog import Watchdog
from hyper_dtensor.comm.world import Collective, Runner, Transport


def _options(kind: Any, **values: Any) -> Any:
    options = kind()
    for name, value in {"asyncOp": True, **values}.items():
        setattr(options, name, value)
    return options


_REDUCE_OPS = {op: getattr(dist.ReduceOp, op.upper()) for op in ("sum", "max", "min", "product")}
_ALL_REDUCE = {op: _options(dist.AllreduceOptions, reduceOp=r) for op, r in _REDUCE_OPS.items()}
_SCATTER = {op: _options(dist.ReduceScatterOptions, reduceOp=r) for op, r in _REDUCE_OPS.items()}
_ALL_GATHER = _options(groups.AllgatherOptions)
_ALL_TO_ALL = _options(dist.AllToAllOptions)
_SUMS_AND_GATHERS = {
    "all_reduce": ("allreduce", _ALL_REDUCE["sum"]),
    "reduce_scatter": (groups.REDUCE_SCATTER, _SCATTER["sum"]),
    "all_gather": (groups.ALL_GATHER, _ALL_GATHER),
}
_SLICE = timedelta(seconds=PATIENCE)


class _Flight(NamedTuple):
    work: Any
    number: int
    call: str
    asked: Collective
    terms: Collective | None = None  # what was sent in its place


class ProcessGroupTransport(Transport):
    """Calls the process group directly: torch.distributed's wrappers only repeat our checks."""

    def __init__(
        self, group: Any, backend: Backend, detector: DesyncDetector, watchdog: Watchdog | None
    ) -> None:
        self.group, self.backend = group, backend
        self.ranks = tuple(dist.get_process_group_ranks(group))
        self._series = groups.digest((group.group_name, self.ranks))
        self._detector, self._watchdog = detector, watchdog
        self._kinds_used: set[str] = set()

    def start(self, collective: Collective, where: str) -> _Flight:
        call = collective.describe(where)
        self._detector.refuse_in_fork(call)
        if self._watchdog:
            work = self._start_watched(self._watchdog, collective, call)
            return _Flight(work, 0, call, collective)
        number, terms = self._detector.count(self._series), self._in_one_round(collective)
        return _Flight(self._launch(terms or collective), number, call, collective, terms)

    def runner(self, kind: str, where: str) -> Runner:
        """Where the host doesn't wait, its time is all that a small collective costs."""
        usual, detector, watchdog = super().runner(kind, where), self._detector, self._watchdog
        if self.backend.blocks:
            return usual
        name, options = _SUMS_AND_GATHERS[kind]
        launch = getattr(self.group, name)

        def run(output: Tensor, flat: Tensor, label: Callable[[], str]) -> None:
            detector.refuse_in_fork(kind)
            if not watchdog:
                detector.count(self._series)
            elif captures.underway or kind not in self._kinds_used:
                return usual(output, flat, label)
            else:
                call = Collective(kind, label(), output, flat).describe(where)
                watchdog.started.append(self._record(call))
            (launch([flat], options) if output is flat else launch(output, flat, options)).wait()

        return run

    def _start_watched(self, watchdog: Watchdog, collective: Collective, call: str) -> Any:
        if captures.underway:  # nothing runs until the replay
            captures.record(self, collective, call)
            return self._launch(collective)
        is_first = collective.kind not in self._kinds_used  # each kind has its own connections
        if is_first and (series := f"{self._series}/connect") not in self._detector.counts:
            # The backend is about to wait for the others, with no timeout and no word of for whom.
            store_gather.barrier(self._detector, series, self.ranks, call, watchdog.timeout)
        watchdog.started.append(record := self._record(call))
        if not is_first:
            return self._launch(collective)
        self._kinds_used.add(collective.kind)
        with watchdog.connecting(record):
            return self._launch(collective)

    def expect(self, call: str) -> None:
        """Count a collective that a compiled graph is about to start on the process group."""
        self._detector.refuse_in_fork(call)
        if not self._watchdog:
            self._detector.count(self._series)
        elif not captures.underway:
            self._watchdog.started.append(self._record(call))

    def replayed(self, calls: captures.Calls) -> None:
        """A graph's collectives never reach the backend's watchdog."""
        assert self._watchdog
        self._watchdog.replayed(self._record(calls.first, calls.count), calls.device)

    def _record(self, call: str, count: int = 1) -> CallRecord:
        number = self._detector.count(self._series, count)
        return CallRecord(self._series, number, self.ranks, call, user_line())

    def _in_one_round(self, collective: Collective) -> Collective | None:
        """For a small all-reduce, the collective that gives every rank all the terms."""
        own, count = collective.input, len(self.ranks)
        if collective.kind != "all_reduce" or own.nbytes * count > self.backend.one_round_bytes:
            return None
        sent = joined([own] * count)
        return Collective("all_to_all", collective.label, torch.empty_like(sent), sent, ([], []))

    def _launch(self, collective: Collective) -> Any:
        kind, _, output, source, argument = collective
        group = self.group
        if kind == "all_reduce":
            return group.allreduce([output], _ALL_REDUCE[argument])
        if kind == "all_gather":
            return getattr(group, groups.ALL_GATHER)(output, source, _ALL_GATHER)
        if kind == "all_to_all":
            send, receive = argument
            return getattr(group, groups.ALL_TO_ALL)(output, source, receive, send, _ALL_TO_ALL)
        if kind == "reduce_scatter":
            return getattr(group, groups.REDUCE_SCATTER)(output, source, _SCATTER[argument])
        return group.broadcast([output], _options(dist.BroadcastOptions, rootRank=argument))

    def finish(self, handle: _Flight) -> None:
        work, _, call, asked, terms = handle
        self._detector.refuse_in_fork(call)
        if not self.backend.blocks:
            work.wait()  # with a timeout, NCCL would block the host
        else:
            try:
                if not _ends_soon(work):
                    self._wait_long(handle)
            except BaseException:
                if not work.is_completed():
                    abandon(self.group, work)
                raise
        if terms:
            asked.output.copy_(fold(terms.output, len(self.ranks), asked.argument))

    def _wait_long(self, flight: _Flight) -> None:
        """In slices, between which Ctrl-C gets through. The backend enforces the timeout."""
        start, detector, look = time.monotonic(), self._detector, 1.0
        work, number, call, asked, terms = flight
        sent_as = (terms or asked).kind
        with detector.waiting(self._series, number, self.ranks, call, sent_as) as record:
            while not work.is_completed():
                if not _ends_soon(work) and time.monotonic() - start > look:
                    look = min(2 * look, look + 10)
                    if error := detector.mismatch(record):
                        raise error
            try:
                work.wait()
            except RuntimeError as cause:
                timeout = groups.group_timeout(self.group) or timedelta()
                left = timeout.total_seconds() - (time.monotonic() - start)
                failed = RuntimeError(f"{call} failed at {record.line}: {cause}")
                raise detector.mismatch(record) or detector.error(record, left) or failed from cause


def _ends_soon(work: Any) -> bool:
    """Whether it ends well within one slice of time."""
    try:
        work.wait(_SLICE)
    except RuntimeError:
        return False
    return True
