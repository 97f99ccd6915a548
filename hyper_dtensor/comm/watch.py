"""Names the ranks that an accelerator's collective is waiting for.

With NCCL and HCCL the host runs ahead, so no Python frame waits that could raise, and the backend
ends the process when its time is up. Before then, a thread compares how many collectives each rank
has started. It never touches a device, so it can't disturb a graph capture.
"""

from __future__ import annotations

import atexit
import contextlib
import logging
import os
import threading
from collections import deque
from collections.abc import Callable

from hyper_dtensor.comm.attendance import Attendance, Turn

REMEMBERED = 4096  # collectives: more than a device's launch queue lets the host run ahead
_log = logging.getLogger("hyper_dtensor")


class Watch:
    def __init__(self, attendance: Attendance, timeout: Callable[[], float]) -> None:
        self.started: deque[Turn] = deque(maxlen=REMEMBERED)
        self._attendance, self._timeout = attendance, timeout
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="hyper_dtensor watch", daemon=True)
        self._thread.start()
        atexit.register(self.stop)

    def stop(self) -> None:
        atexit.unregister(self.stop)
        self._stop.set()
        self._thread.join(5)
        # So that a rank that runs on doesn't miss us. Only torchrun's store is sure to be there.
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            self._attendance.publish()

    def _run(self) -> None:
        """Every rank publishes once per round, so after two rounds its silence means something."""
        rounds: deque[list[Turn]] = deque([[], []])
        with contextlib.suppress(RuntimeError):  # the store ends with its job
            while not self._stop.wait(self._timeout() / 4):
                rounds.append([self.started.popleft() for _ in range(len(self.started))])
                if rounds[-1]:
                    self._attendance.publish()
                self._report(rounds.popleft())

    def _report(self, turns: list[Turn]) -> None:
        latest = {turn.series: turn for turn in turns}
        reached = {
            series: min(status.counts.get(series, 0) for status in missing.values())
            for series, turn in latest.items()
            if (missing := self._attendance.missing(turn))
        }
        late = (turn for turn in turns if turn.number > reached.get(turn.series, turn.number))
        if (first := next(late, None)) and (error := self._attendance.error(first)):
            _log.error("Rank %d is still waiting: %s", self._attendance.rank, error)
