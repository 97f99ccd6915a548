"""`check()`: compare each op with one device, and each rank's program with the others'.

Before an op the ranks compare the call and its operands' replicas, through the store. After it they
share their exceptions, and then their verdicts, so that all raise together.
"""

from __future__ import annotations

import contextlib
import zlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from hyper_dtensor import _compat, comm
from hyper_dtensor._compat import observing
from hyper_dtensor.comm.rank_errors import by_rank
from hyper_dtensor.comm.world import World
from hyper_dtensor.debug import reference, replicas
from hyper_dtensor.debug.whole import Whole, whole
from hyper_dtensor.errors import ShardingError
from hyper_dtensor.layout.mesh import Mesh
from hyper_dtensor.rules.registry import names_of
from hyper_dtensor.rules.schema import Schema, flatten, schema_of
from hyper_dtensor.runtime import custom_rules
from hyper_dtensor.runtime.aliasing import linked_views, reduction_cache
from hyper_dtensor.runtime.core import wrapper
from hyper_dtensor.runtime.core.buffers import checksum
from hyper_dtensor.runtime.core.containers import is_strided
from hyper_dtensor.runtime.core.wrapper import ShardedTensorBase
from hyper_dtensor.runtime.handlers import storage
from hyper_dtensor.runtime.handlers.rng import attention, counter
from hyper_dtensor.runtime.lazy import state as lazy
from hyper_dtensor.runtime.observe import observers, provenance

TIMEOUT = 20.0
_MAX_TEXT = 200
_OUR_BUG = "Its rule is built in, so this is a bug in hyper_dtensor: please report it."
_UNINITIALIZED = frozenset(
    ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
)
_IGNORE_SELF = frozenset(("copy_", "fill_", "zero_", "_foreach_copy_", "_foreach_zero_"))
_READ_STORAGE = ("as_strided_copy", "as_strided_scatter", "_reshape_alias", "_reshape_alias_copy")


class Check(observers.Observer):
    needs_all_ranks = True

    def __init__(self, timeout: float = TIMEOUT, syncs_at_end: bool = True) -> None:
        self.timeout, self.syncs_at_end = timeout, syncs_at_end

    @contextlib.contextmanager
    def context(self) -> Iterator[None]:
        with provenance.following(), _Mode(self) as mode:
            yield
        # Otherwise a rank that ran one op more would wait for its whole timeout.
        known = comm.known_meshes() if self.syncs_at_end else []
        largest = sorted(known, key=lambda mesh: len(mesh.ranks))[-1:]
        meshes = {frozenset(m.ranks): m for m in (*largest, *mode.meshes) if m in known}
        for mesh in sorted(meshes.values(), key=lambda mesh: (-len(mesh.ranks), mesh.names)):
            self.gather_objects(mesh, "the end of check()")

    def permit(self, cause: observers.Cause, routes: observers.Routes) -> None:
        steps = [step for _, steps in routes for step in steps if step.communicates]
        if steps and cause.plan is None:
            self.gather_objects(steps[0].src.mesh, f"{cause.op}({steps[0].src} -> {steps[-1].dst})")

    def gather_objects(self, mesh: Mesh, what: str, payload: Any = None) -> list[Any]:
        if len(what) > _MAX_TEXT:
            what = f"{what[:_MAX_TEXT]}... #{zlib.crc32(what.encode()):08x}"
        return comm.gather_objects(mesh, what, payload, timeout=self.timeout)


def check(*, timeout: float = TIMEOUT) -> contextlib.AbstractContextManager[None]:
    """A context that compares each op with one device, and the ranks with each other.

    Every rank must enter it. Each holds an op's whole operands, so check a small configuration.

    Args:
        timeout: The seconds that a rank waits for the others at each op.

    Raises:
        ValueError: If `timeout` is not positive.
        ShardingError: Within the context, on every rank, at the first op whose result is not one
            device's, whose operands' replicas differ, or that not all ranks run.

    Example:
        >>> x = hd.ones(4, device_mesh=mesh, placements=("tp",))
        >>> with hd.check():
        ...     y = x + torch.full((4,), mesh.get_rank())
        Traceback (most recent call last):
        hyper_dtensor.errors.ShardingError: add has an operand whose replicas differ...
    """
    if isinstance(timeout, bool) or not isinstance(timeout, (int, float)) or not timeout > 0:
        raise ValueError(f"check: timeout must be a positive number of seconds, not {timeout!r}")
    return observers.observing(Check(timeout))


class _Mode(observing.TorchDispatchMode):
    def __init__(self, owner: Check) -> None:
        super().__init__()
        self.owner, self.writes = owner, replicas.Writes()
        self.meshes: dict[Mesh, None] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.owner not in observers.active() or not isinstance(op, _compat.Op):
            return op(*args, **kwargs)
        schema = schema_of(op)
        named = schema.bind(args, kwargs)
        tensors = [x for _, _, x in schema.walk(named, Tensor)]
        _fill_lazy(tensors)
        if _is_free(schema, tensors):
            result = op(*args, **kwargs)
            _fill_lazy(result)
            draw = self._draw(schema, named, tensors)
        else:
            checked = _Op(self, schema, named, tensors)
            self.meshes[checked.mesh] = None
            result, draw = checked.run(args, kwargs), ""
        if not schema.is_view or schema.packet == "lift_fresh":
            self._note(schema, named, result, draw)
        return result

    def _draw(self, schema: Schema, named: Mapping[str, Any], tensors: list[Tensor]) -> str:
        """Where the random numbers in an unchecked op's results were drawn, if there are any."""
        tensors = list(filter(_has_values, tensors))
        if not schema.has_tag("nondeterministic_seeded"):
            return next(filter(None, (self.writes[x].draw for x in tensors)), "")
        seed = (named.get("generator") or torch.default_generator).initial_seed()
        return f"at {comm.user_line()} with seed {seed}"

    def _note(self, schema: Schema, named: Mapping[str, Any], result: Any, draw: str) -> None:
        line = comm.user_line()
        specified = {id(x) for _, x in reference.results(schema, named, result)}
        for x in flatten([result, *(named[name] for name in schema.written)]):
            if isinstance(x, Tensor) and _has_values(x):
                self.writes[x] = replicas.Write(line, draw, id(x) not in specified)
                if schema.packet in _UNINITIALIZED:  # so that its replicas are equal
                    wrapper.local_of(x).zero_()


def _fill_lazy(tensors: Any) -> None:
    """A check reads memory."""
    for x in filter(lazy.of, flatten(tensors)):
        lazy.memory_of(x)


def _has_values(x: Tensor) -> bool:
    shard = wrapper.local_of(x)
    is_plain = type(shard) in (Tensor, torch.nn.Parameter) and shard.layout == torch.strided
    return is_plain and not (shard.is_meta or shard.is_nested or shard.is_quantized)


def _is_free(schema: Schema, tensors: Sequence[Tensor]) -> bool:
    """Whether one rank may run the op alone, as when it logs a loss that it holds whole."""
    sharded = [x for x in tensors if isinstance(x, ShardedTensorBase)]
    if not sharded or schema.packet in ("detach", "_has_compatible_shallow_copy_type"):
        return True
    # Autocast casts a weight under a lock that simulated ranks share, so none may wait in there.
    is_weight = sharded[0].is_leaf and sharded[0].requires_grad
    if schema.packet == "_to_copy" and is_weight and World.simulated:
        return True
    are_whole = all(reduction_cache.known_total(x)._spec.is_replicated for x in sharded)
    return are_whole and all(x.ndim == 0 for x in tensors) and not schema.written


class _Op:
    """The check of one op."""

    def __init__(
        self, mode: _Mode, schema: Schema, named: dict[str, Any], tensors: list[Tensor]
    ) -> None:
        self.mode, self.schema, self.named, self.tensors = mode, schema, named, tensors
        first, *others = {x._spec.mesh: None for x in tensors if isinstance(x, ShardedTensorBase)}
        self.mesh = comm.root_of(first) if others else first
        given = [(n, v) for n, v in named.items() if v is not schema.defaults.get(n, schema)]
        self.text = f"{schema.packet}({', '.join(self._describe(v) for _, v in given)})"

    def _describe(self, value: Any) -> str:
        """What must be the same on every rank."""
        if isinstance(value, (list, tuple)):
            return f"[{', '.join(map(self._describe, value))}]"
        if isinstance(value, Tensor):
            return str(wrapper.spec_on(self.mesh, value) if is_strided(value) else value.layout)
        if isinstance(value, (int, float, complex, str, torch.dtype, type(None))):
            return repr(value)
        return value.type if isinstance(value, torch.device) else type(value).__name__

    def run(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        schema = self.schema
        self.mode.owner.gather_objects(self.mesh, self.text)
        one_device = self._prepare() if self._is_comparable() else None
        error: Exception | None = None
        try:
            result = schema.op(*args, **kwargs)
        except Exception as raised:
            error = raised
        self._share(error)
        _fill_lazy(result)
        found = reference.results(schema, self.named, result)
        # A gradient whose reduction is in flight is checked when it is read.
        if one_device and not any(linked_views.is_outdated(x) for _, x in found):
            self._compare(one_device, found)
        return result

    def _is_comparable(self) -> bool:
        schema = self.schema
        if schema.packet in (*_UNINITIALIZED, *_READ_STORAGE) or storage.handler(schema):
            return False
        if schema.is_view and any(map(linked_views.is_outdated, self.tensors)):
            return False
        return all(map(_has_values, self.tensors))

    def _prepare(self) -> reference.Reference | None:
        """Compare the operands' replicas, and gather what one device needs."""
        schema, read = self.schema, []
        if attention.has_split_mask(schema, self.named):
            return None  # each shard has its own seed, which one device couldn't use
        for name, i, x in schema.walk(self.named, Tensor):
            linked_views.refresh(x, schema.packet)
            if _is_read(schema, name):
                read.append((name if i is None else f"{name}[{i}]", x))
        prints = [replicas.fingerprint(self.mesh, x, self.mode.writes[x]) for _, x in read]
        found = self.mode.owner.gather_objects(self.mesh, self.text, (prints, self._random_state()))
        for i, (title, x) in enumerate(read):
            theirs = [each[i] for each, _ in found]
            if lines := replicas.difference(self.mesh, title, x, theirs, self.mode.writes[x]):
                self._fail("has an operand whose replicas differ", lines)
        states = {state for _, state in found}
        if len(states) > 1 or (states != {None} and counter.is_enabled()):
            return None  # the values are not meant to be those of this rank's generator
        return reference.Reference(schema, self.named, list(map(whole, self.tensors)))

    def _random_state(self) -> int | None:
        if not self.schema.has_tag("nondeterministic_seeded") or self.named.get("dropout_p") == 0:
            return None
        source = self.named.get("generator") or _compat.default_generator(self.tensors[0].device)
        return checksum(source.get_state())

    def _share(self, error: Exception | None) -> None:
        text = error and f"{type(error).__name__}: {error}"
        if isinstance(error, comm.MissingRankError):
            raise error
        found = self.mode.owner.gather_objects(self.mesh, f"the end of {self.text}", text)
        if error and all(found):
            raise error
        if any(found):
            states = dict(zip(self.mesh.ranks, (each or "no error" for each in found), strict=True))
            self._fail("raised on some ranks only", [by_rank(states), *self._rule()], error)

    def _compare(self, one_device: reference.Reference, found: list[tuple[str, Any]]) -> None:
        values = [self._value(x) for _, x in found]
        verdict = None
        try:
            if difference := one_device.difference(values):
                title, x = found[difference[0]]
                verdict = f"{title.capitalize()}, {self._describe(x)}, {difference[1]}."
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            verdict = f"One device raises {type(error).__name__}: {error}"
        verdicts = self.mode.owner.gather_objects(self.mesh, f"the results of {self.text}", verdict)
        if verdict := next(filter(None, verdicts), None):
            blame = self._rule() or [_OUR_BUG] * ("::" not in self.schema.packet)
            self._fail("differs from one device", [f"  {self.text}", verdict, *blame])

    def _value(self, x: Any) -> Whole | None:
        if isinstance(x, Tensor):
            return whole(x) if _has_values(x) else None
        value = reference.as_tensor(x)
        return None if value is None else Whole(value, (), None)

    def _rule(self) -> list[str]:
        for name in names_of(self.schema):
            if name in custom_rules.registered:
                return [f"Its rule is {custom_rules.registered[name]}"]
        return []

    def _fail(self, what: str, lines: list[str], cause: Exception | None = None) -> NoReturn:
        place, op = provenance.here(), self.schema.packet
        if _compat.backward_id() >= 0:
            op += f" in the backward of {place.call}" if place.call else " in backward"
        raise ShardingError("\n".join([f"{op} {what}.", f"  at {place}", *lines])) from cause


def _is_read(schema: Schema, name: str) -> bool:
    """Whether the op uses the argument's values. Others may be uninitialized memory."""
    packet = schema.packet
    is_template = packet in _IGNORE_SELF or packet.endswith("_like") or packet.startswith("new_")
    is_ignored = name == "self" and (is_template or packet in counter.FILLS)
    return not (schema.is_view or name in schema.outs or is_ignored)
