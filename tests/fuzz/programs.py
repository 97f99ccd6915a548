"""Write random programs. Each statement is tried on one device first, so the next knows the shapes.

A statement that raises there is sometimes kept, with the type that it must raise on a mesh too.
"""

import copy
import functools
import math
import pickle
import warnings
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st

import hyper_dtensor as hd
import statements
import twins
from layouts import MESHES, random_placements, random_shape

DTYPES = [torch.float32] * 8 + [torch.float64, torch.int64, torch.int64, torch.int32]
DTYPES += [torch.bool, torch.uint8, torch.complex64]
FAILURES = (Exception, pytest.fail.Exception)
TORCHS_GAPS = ("INTERNAL ASSERT", "doesn't currently support mutable TensorLists")
LARGEST, MOST_ELEMENTS = 256, 400
KINDS = [
    (0.7, "{new} = {fresh}", [""]),
    (8, "{new} = ", statements.VIEWS),
    (5, "{new} = ", statements.FUNCTIONS),
    (7, "", statements.WRITES),
    (1, "", statements.FILLS),
    (1.5, "", statements.METADATA),
    (4, "", statements.BACKWARD),
    (2, "yield ", statements.OBSERVED),
    (0.7, "", statements.ASIDES),
]


def double_shard(x):
    """Doubling the terms doesn't double a product, nor a maximum if an integer term overflows."""
    unfit = ["product"] + ["max", "min"] * (not x.is_floating_point())
    is_unfit = any(p.is_partial(op) for p in getattr(x, "placements", ()) for op in unfit)
    (x.data if is_unfit else twins.shard(x)).mul_(2)


def peek(x):
    """What one rank may do alone."""
    is_mine = isinstance(x, hd.ShardedTensor) and twins.current_mesh().get_rank() == 1
    if is_mine and "outdated" not in repr(x):
        x.detach().to_local().sum()


NAMES = {
    **{name: getattr(twins, name) for name in ("numbers", "put", "move", "gather", "shard")},
    **{name: getattr(hd, name) for name in ("Shard", "Replicate", "Partial")},
    **{"torch": torch, "F": F, "hd": hd, "copy": copy, "pickle": pickle, "pytest": pytest},
    **{"double_shard": double_shard, "peek": peek},
}


class Program(NamedTuple):
    axes: dict
    lines: list

    def __repr__(self):
        axes = ", ".join(f"{name}={size}" for name, size in self.axes.items())
        return f"@like_one_device({axes})\n{self.source}"

    @property
    def source(self):
        body = "\n".join(self.lines).replace("\n", "\n    ")
        return f"def test():\n    {body}\n    yield\n"

    def check(self, ranks=hd.simulate):
        twins.check(self.function(), ranks, **self.axes)

    def runs(self):
        """Whether one device gets through it."""
        try:
            twins.record(self.function())
        except FAILURES:
            return False
        return True

    def function(self):
        scope = dict(NAMES)
        exec(self.source, scope)
        return scope["test"]


def programs(meshes=MESHES):
    # Hypothesis picks the seed. `shrunk` drops lines, which works better than changing choices
    # on which all later shapes depend.
    return st.randoms(use_true_random=True).map(lambda rng: write(rng, meshes))


def write(rng, meshes=MESHES):
    writer = Writer(rng, rng.choice(meshes))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        for _ in range(rng.randint(1, 2)):
            writer.attempt("{new} = {fresh}")
        length = rng.randint(6, 18)
        try:
            for _ in range(200):
                if len(writer.lines) < length:
                    writer.attempt(writer.template())
        except Unrepeatable:
            return write(rng, meshes)
    names = list(writer.live)
    rng.shuffle(names)
    endings = [f"yield {n}, {n}.grad" if writer.has_gradients else f"yield {n}" for n in names]
    program = Program(writer.axes, writer.lines + endings)
    # The writer's own looks at a view refresh its `grad_fn`, on which torch's checks can depend.
    return program if program.runs() else write(rng, meshes)


def shrunk(program):
    """A failing program without the lines that it doesn't need to fail."""
    for i in reversed(range(len(program.lines))):
        shorter = program._replace(lines=program.lines[:i] + program.lines[i + 1 :])
        try:
            if shorter.runs():
                shorter.check()
        except FAILURES:
            program = shorter
    return program


class Unrepeatable(Exception):
    """One device ran the lines only because the writer looked at the tensors in between."""


class Writer:
    def __init__(self, rng, axes):
        self.rng, self.axes = rng, axes
        self.has_gradients, self.is_odd = rng.random() < 0.4, rng.random() < 0.15
        self.weights = [weight * rng.choice([0.2, 1, 1, 3]) for weight, _, _ in KINDS]
        self.lines, self.done, self.reshaped = [], [], set()
        self.replay()

    @property
    def live(self):
        return {name: x for name, x in self.scope.items() if isinstance(x, torch.Tensor)}

    def template(self):
        _, head, options = self.rng.choices(KINDS, self.weights)[0]
        return head + self.rng.choice(options) if self.live else "{new} = {fresh}"

    def replay(self):
        self.scope = dict(NAMES)
        torch.default_generator.manual_seed(0)
        try:
            for code in self.done:
                exec(code, self.scope)
        except RuntimeError as error:
            raise Unrepeatable from error

    def attempt(self, template):
        blanks = Blanks(self)
        try:
            line = template.format_map(blanks)
        except (IndexError, ValueError, RuntimeError):  # nothing fits a blank
            return
        if template in statements.WRITES and not is_writable(blanks.tensor):
            return
        frozen = [name for name, x in blanks.live.items() if x.is_inference()]
        if any(f"{name}.{alias}" in line for name in frozen for alias in ("data", "detach")):
            return  # torch forgets that these are inference tensors, and allows writes to them
        has_conjugates = any(".conj()" in earlier for earlier in self.lines)
        if has_conjugates and ("as_strided" in line or "resize_" in line):
            return  # see docs/limits.md
        code = compile(line.removeprefix("yield "), "<program>", "exec")
        before, geometry = self.snapshot(), self.geometry_under_views(line)
        try:
            exec(code, self.scope)
        except Exception as error:
            is_clean = self.snapshot() == before and not any(s in str(error) for s in TORCHS_GAPS)
            if is_clean and self.rng.random() < 0.15 and not isinstance(error, AttributeError):
                self.lines.append(f"with pytest.raises({type(error).__name__}):\n    {line}")
            self.replay()
            return
        changed = {
            n for n, old in geometry.items() if n in self.live and old != geometry_of(self.live[n])
        }
        if all(map(is_tame, self.live.values())) and not self.tracks(self.reshaped | changed):
            self.reshaped |= changed
            self.lines.append(line)
            self.done.append(code)
        else:
            self.replay()

    def geometry_under_views(self, line):
        """Of the tensors that autograd must not track once that changes: see docs/limits.md."""
        bases = [x._base for x in self.live.values()]
        is_view_op = any(
            f".{op}_(" in line for op in ("squeeze", "unsqueeze", "transpose", "as_strided")
        )
        return {
            name: geometry_of(x)
            for name, x in self.live.items()
            if any(x is base for base in bases)
            or (x._base is not None and (x._use_count() > 1 or not is_view_op))
        }

    def tracks(self, names):
        watched = [self.live[name] for name in names if name in self.live]
        tracked = [x for x in self.live.values() if x.requires_grad]
        return any(x.untyped_storage() is y.untyped_storage() for x in watched for y in tracked)

    def snapshot(self):
        tensors = [t for x in self.live.values() for t in (x, x.grad) if t is not None]
        return [
            (t.shape, t.stride(), str(t.tolist())) for t in tensors
        ], torch.get_rng_state().tolist()


def geometry_of(x):
    return x.shape, x.stride(), x.storage_offset()


def is_tame(x):
    """Whether the values are small multiples of 1/4, or not finite."""
    if x.numel() > MOST_ELEMENTS or x.ndim > 5:
        return False
    if x.requires_grad and x._base is not None and not x._base.requires_grad:
        return False  # see docs/limits.md
    try:
        twins.facts(x)
    except RuntimeError:  # autograd has given up on this view
        return False
    values = x.detach().resolve_conj()
    values = (torch.view_as_real(values) if x.is_complex() else values).double()
    values = values if x.is_complex() else values.nan_to_num(0, 0, 0)
    is_small = bool(((values.abs() <= LARGEST) & (values * 4 % 1 == 0)).all())
    return is_small and (x.grad is None or is_tame(x.grad))


def addresses(x):
    """The byte at which each element starts."""
    cells = torch.arange(x.untyped_storage().nbytes() // x.itemsize + 1) * x.itemsize
    return cells.as_strided(x.shape, x.stride(), x.storage_offset())


def is_writable(x):
    return addresses(x).unique().numel() == x.numel() and not x.is_inference()


def shares_memory(a, b):
    if a.untyped_storage().data_ptr() != b.untyped_storage().data_ptr():
        return False
    return a.dtype != b.dtype or bool(torch.isin(addresses(a), addresses(b)).any())


class Blanks:
    """The values of one statement's blanks. Properties are drawn once, and methods at each use."""

    def __init__(self, writer):
        self.rng, self.writer, self.live = writer.rng, writer, writer.live
        self.new = f"v{len(writer.lines)}"
        names = list(self.live)
        if names:
            rich = [name for name in names if self.live[name].numel() > 1]
            self.x = self.rng.choice(names + rich * 2 + rich[-2:] * 4)
            self.y = self.rng.choice(names)
            self.tensor = self.live[self.x]
            self.shape = list(self.tensor.shape)

    def __getitem__(self, name):
        value = getattr(self, name)
        return value() if callable(value) else value

    # Numbers

    def flag(self):
        return self.rng.random() < 0.5

    def small(self):
        return self.rng.randint(1, 3)

    def offset(self):
        return self.rng.randint(-2, 2)

    def end(self):
        return self.rng.choice([0, -1, 1])

    def scalar(self):
        odd = ["torch.inf", "torch.nan"] * (self.writer.is_odd and self.tensor.is_floating_point())
        return self.rng.choice([0, 1, 2, 3, -1, 1.0, 0.5, True, *odd])

    def dtype(self):
        return self.rng.choice([d for d in DTYPES if d != torch.uint8])

    def dim(self):
        ndim = max(len(self.shape), 1)
        return self.rng.randrange(-ndim, ndim) if self.rng.random() > 0.02 else ndim + 1

    @functools.cached_property
    def d(self):
        return self.rng.randrange(len(self.shape))

    def dims(self):
        return self.rng.sample(range(len(self.shape)), self.rng.randint(1, len(self.shape)))

    def position(self):
        return self.rng.randint(-self.shape[self.d], self.shape[self.d])

    # Shapes

    def _factored(self, count, parts):
        if count == 0:
            return self.rng.sample([0, 2, 3, 1][:parts], parts)
        found = []
        for _ in range(parts - 1):
            found.append(self.rng.choice([n for n in range(1, count + 1) if count % n == 0]))
            count //= found[-1]
        return self.rng.sample([*found, count], parts)

    def reshaped(self):
        return self._factored(math.prod(self.shape), self.rng.randint(1, 4))

    def factors(self):
        return self._factored(self.shape[self.d], self.rng.randint(2, 3))

    def permutation(self):
        return self.rng.sample(range(len(self.shape)), len(self.shape))

    def expanded(self):
        return [2] * self.flag() + [self.small() if n == 1 else -1 for n in self.shape]

    def repeats(self):
        return [self.rng.randint(1, 2) for _ in range(len(self.shape) + self.flag())]

    def window(self):
        ndim = self.small()
        sizes, steps = ([self.rng.randint(low, 4) for _ in range(ndim)] for low in (1, 0))
        return f"{sizes}, {steps}, {self.rng.choice([None, 0, 1, 2])}"

    def reinterpreted(self):
        if self.tensor.is_inference():  # torch would forget that, and allow writes
            return ""
        if self.tensor.shape[-1:] == (1,):  # its stride decides, and may differ: see docs/limits.md
            return ""
        if self.tensor.is_complex():
            return self.rng.choice([".real", ".imag", ".view(torch.float32)"])
        if self.tensor.is_floating_point():
            return ".view(torch.complex64)" * (self.tensor.dtype == torch.float32)
        if self.tensor.dtype == torch.bool:  # a write could leave bytes that are no booleans
            return ""
        return f".view({self.rng.choice([torch.int32, torch.int64, torch.uint8])})"

    # Indices

    def _slice(self, size):
        start, stop = sorted(self.rng.randint(0, size) for _ in range(2))
        options = [":", f"{start}:", f":{stop}", f"{start}:{stop + 1}", f"{start}::{self.small()}"]
        return self.rng.choice(
            options + [str(self.rng.randrange(-size, size))] * 2 if size else options
        )

    def basic(self):
        entries = [self._slice(size) for size in self.shape[: self.rng.randint(1, 4)]]
        if self.rng.random() < 0.1:
            entries.insert(self.rng.randint(0, len(entries)), "None")
        return ", ".join(entries) or "..."

    @functools.cached_property
    def part(self):
        return self.basic()

    def filling(self):
        shape = eval(f"x[{self.part}]", {"x": self.tensor}).shape
        return self._made(self._broadcast(shape), self.tensor.dtype)

    def _positions(self, shape):
        size = self.shape[self.d]
        picks = [self.rng.randrange(size) for _ in range(math.prod(shape))]
        return self._placed(f"torch.tensor({picks}).long().view({shape})", shape, torch.int64)

    def index(self):
        return self._positions([self.rng.randint(0, 4)])

    def indices(self):
        return self._positions([self.rng.randint(1, min(n, 3)) for n in self.shape])

    def fancy(self):
        return ":, " * self.d + self.index()

    def mask(self):
        return self._made(self.shape, torch.bool)

    # Tensors

    def placements(self, shape=None, dtype=None):
        shape, dtype = (self.shape, self.tensor.dtype) if shape is None else (shape, dtype)
        return random_placements(self.rng, shape, list(self.writer.axes.values()), dtype)

    def _placed(self, text, shape, dtype):
        chance, axes = self.rng.random(), self.writer.axes
        if chance < 0.12:
            return text
        if chance < 0.18 and len(axes) > 1:
            name = self.rng.choice(list(axes))
            return (
                f"put({text}, {random_placements(self.rng, shape, [axes[name]], dtype)}, {name!r})"
            )
        return f"put({text}, {self.placements(shape, dtype)})"

    def _made(self, shape, dtype):
        order = list(range(len(shape)))
        if self.rng.random() < 0.2:
            self.rng.shuffle(order)
        arguments = [*(shape[d] for d in order), f"seed={self.rng.randrange(9)}"]
        arguments += [f"dtype={dtype}"] * (dtype != torch.float32) + [
            "odd=True"
        ] * self.writer.is_odd
        text = f"numbers({', '.join(map(str, arguments))})"
        if order != sorted(order):
            text += f".permute({[order.index(d) for d in range(len(order))]})"
        return self._placed(text, list(shape), dtype)

    def fresh(self):
        dtype = self.rng.choice(DTYPES)
        text = self._made(random_shape(self.rng), dtype)
        if self.writer.has_gradients and dtype.is_floating_point:
            text += self.rng.choice([".requires_grad_()", ".requires_grad_()", ""])
        return text

    def _broadcast(self, shape):
        if self.rng.random() < 0.6:
            return shape
        return [n if self.flag() else 1 for n in shape[self.rng.randint(0, len(shape)) :]]

    def _either(self, shape, fits):
        """A live tensor that fits, or a new one."""
        found = [name for name, x in self.live.items() if fits(x)]
        if found and self.rng.random() < 0.6:
            return self.rng.choice(found)
        dtype = self.tensor.dtype if self.rng.random() < 0.9 else self.dtype()
        return self._made(shape, dtype)

    def _broadcasts(self, x):
        pairs = zip(x.shape[::-1], self.shape[::-1], strict=False)
        return x.ndim <= len(self.shape) and all(a in (1, b) for a, b in pairs)

    def same(self):
        return self._either(self.shape, lambda x: list(x.shape) == self.shape)

    def like(self):
        return self._either(self._broadcast(self.shape), self._broadcasts)

    def operand(self):
        return self.like() if self.rng.random() < 0.75 else self.scalar()

    def matrix(self):
        size = self.shape[-1]
        shape = [size, *[self.rng.randint(1, 5)] * (self.rng.random() < 0.8)]
        return self._either(shape, lambda x: x.ndim == 2 and len(x) == size)

    def leaf(self):
        return self.rng.choice([n for n, x in self.live.items() if x.is_leaf and x.requires_grad])

    def sharded(self):
        """A plain tensor can't become an alias of a sharded one, so take one that surely isn't."""
        names = [line.partition(" = put(")[0] for line in self.writer.lines]
        return self.rng.choice([name for name in names if name in self.live])

    def _is_safe(self, x):
        """Whether one device defines a write that reads `x`: it does the obvious, or raises."""
        target = self.tensor
        if x is target or not shares_memory(x, target):
            return True
        if torch.equal(addresses(x), addresses(target)) and x.stride() != target.stride():
            return False  # see docs/limits.md
        return x.is_contiguous() and target.is_contiguous()

    def source(self):
        shape = self._broadcast(self.shape)
        return self._either(shape, lambda x: self._broadcasts(x) and self._is_safe(x))

    def twin(self):
        return self._either(self.shape, lambda x: list(x.shape) == self.shape and self._is_safe(x))

    def apart(self):
        found = [n for n, x in self.live.items() if not shares_memory(x, self.tensor)]
        return self.rng.choice([n for n in found if is_writable(self.live[n])])
