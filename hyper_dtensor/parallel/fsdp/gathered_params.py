"""The gathered copies of a fully sharded layer's weights, which hold memory only while in use.

Freeing empties their storage, so saved views don't keep it alive. While the layer is closed, any op
that touches a copy first has it gathered again if it is freed or out of date.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence

import torch

from hyper_dtensor.comm import captures
from hyper_dtensor.errors import ShardingError
from hyper_dtensor.parallel.fsdp.offload import Offloader
from hyper_dtensor.parallel.fsdp.weight import CAUSE, Weight, shard_of
from hyper_dtensor.runtime.aliasing import alias_state
from hyper_dtensor.runtime.core import streams
from hyper_dtensor.runtime.core.wrapper import ShardedTensorBase
from hyper_dtensor.runtime.redistribute import moves


class GatheredParams:
    """Weights that travel together. `on_start` is told whenever they take memory."""

    takes_memory = True

    def __init__(
        self,
        weights: Sequence[Weight],
        offloader: Offloader | None,
        on_start: Callable[[GatheredParams], None],
    ) -> None:
        self.weights, self.on_start = weights, on_start
        self.offloader = offloader
        self.gradient_nbytes = sum(weight.gradient_nbytes for weight in weights)
        self.producer = streams.Producer(None)  # of the latest gather
        self.source_stamps: list[int] | None = None  # while they have memory
        self.wait: Callable[[], list[ShardedTensorBase]] | None = None
        self.is_open = False  # their layer is running, forward or backward
        self.is_kept = False  # for a later pass
        self.has_gaps = False  # some were dropped
        self.backward_id = -1  # of the pass that opened them
        # Weakly, since the garbage collector can't see a cycle through a native alias state.
        self._guard = functools.partial(_before_use, weakref.ref(self))
        self._set_guard(weights, self._guard)

    def have_sources(self) -> bool:
        return all(weight.has_source() for weight in self.weights)

    def are_current(self) -> bool:
        return (
            not self.has_gaps
            and self.source_stamps == self._stamps()
            and not any(weight.is_written() for weight in self.weights)
            and not (self.is_kept and self._may_be_replayed())
            and self.have_sources()
        )

    def _stamps(self) -> list[int]:
        return [alias_state.writes_to(shard_of(weight.source)) for weight in self.weights]

    def _may_be_replayed(self) -> bool:
        """A device graph writes parameters with no op, and must hold its own gathers."""
        return bool(captures.underway) or any(w.place[0].has_unseen_writes for w in self.weights)

    # Memory

    def start(self) -> None:
        """Start gathering, unless what is there or on its way is up to date."""
        if self.source_stamps is not None:
            if self.are_current():
                return
            self.reshard()
        if not self.have_sources():
            raise ShardingError(
                "a fully sharded parameter's data was replaced, as by `p.data = ...` or `.to()`, "
                "but a backward pass or a kept view still needs the old values. Replace it after "
                "backward, and keep clones of weights, not views."
            )
        shards = [shard_of(weight.source) for weight in self.weights]
        copies = [weight.copy for weight in self.weights]
        if self.offloader:
            stream = self.offloader.upload_stream(shards)
        else:
            stream = next(filter(None, (streams.current(x.device) for x in shards)), None)
        self.producer = streams.Producer(stream)
        with torch.no_grad(), self.producer.resumed():
            if self.offloader:
                shards = list(map(self.offloader.upload, shards, (x.device for x in copies)))
            shards = [x.to(copy.dtype) for x, copy in zip(shards, copies, strict=True)]  # type: ignore[misc]
            self.wait = moves.start_copies(CAUSE, shards, [copy._spec for copy in copies])
        self.source_stamps = self._stamps()
        self.on_start(self)

    def unshard(self) -> None:
        self.start()
        self._land()
        self.producer.acquire()

    def _land(self) -> None:
        if self.wait:
            wait, self.wait = self.wait, None
            with self.producer.resumed():
                for weight, value in zip(self.weights, wait(), strict=True):
                    weight.fill(value)

    def acquire(self) -> None:
        """Count the current stream among those that use them."""
        if self.source_stamps is not None and not self.wait:
            self.producer.acquire()

    def drop(self, weight: Weight) -> None:
        """Free one that backward is done with. If an op still touches it, all are gathered."""
        self.has_gaps = True
        self._set_guard([weight], self._guard)
        self._free([weight])

    def reshard(self) -> None:
        if self.source_stamps is None:
            return
        self.close()
        self._land()
        self.source_stamps, self.has_gaps, self.is_kept = None, False, False
        self._free(self.weights)
        if written := [weight for weight in self.weights if weight.is_written()]:
            for weight in written:
                weight.forget_writes()
            raise ShardingError(
                "a view of a fully sharded weight was kept from its layer's forward and written "
                "afterwards, which doesn't change the parameter. Write to the parameter itself."
            )

    def _free(self, weights: Sequence[Weight]) -> None:
        self.producer.release()
        for weight in weights:
            weight.free()

    # The layer's view

    def open(self) -> None:
        """Show up-to-date copies to the layer, whose ops then use them unchecked."""
        self.unshard()
        if not self.is_open:
            self.is_open = True
            self._set_guard(self.weights, None)
        for weight in self.weights:
            weight.show()

    def await_gradients(self) -> None:
        for weight in self.weights:
            weight.await_gradient()

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            for weight in self.weights:
                weight.hide()
            self._set_guard(self.weights, self._guard)

    @staticmethod
    def _set_guard(weights: Sequence[Weight], guard: Callable[[], bool] | None) -> None:
        for weight in weights:
            alias_state.set_wait(weight.state, guard)

    def renew(self) -> None:
        """Make the copies right for an op that the schedule did not foresee."""
        if self.is_open:
            shown = [weight for weight in self.weights if weight.is_shown]
            self.unshard()
            self.is_open = True
            self._set_guard(self.weights, None)
            for weight in shown:
                weight.show()
        else:
            self.unshard()
        if self.offloader:
            self.offloader.wait_for_uploads()


def _before_use(reference: Callable[[], GatheredParams | None]) -> bool:
    if (gathered := reference()) is None:
        raise ShardingError(
            "a view of a fully sharded weight was kept from its layer's forward, and the layer has "
            "other weights now, or is gone. Keep a clone instead."
        )
    gathered.renew()
    return True
