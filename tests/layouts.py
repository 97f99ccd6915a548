"""Meshes, placements and specs for property tests."""

import itertools
import math

import torch
from hypothesis import HealthCheck, settings

from hyper_dtensor import Partial, Replicate, Shard
from hyper_dtensor.layout.mesh import Mesh
from hyper_dtensor.layout.named import resolve
from hyper_dtensor.layout.spec import Spec, dense_strides

MESHES = [
    {"a": 2},
    {"a": 3},
    {"a": 3},
    {"a": 4},
    {"a": 2, "b": 2},
    {"a": 2, "b": 2},
    {"a": 3, "b": 2},
    {"a": 1, "b": 2},
    {"a": 2, "b": 1, "c": 2},
    {"a": 2, "b": 2, "c": 2},
]


def quickly(count):
    """Settings for a property test that tries the same `count` examples in every run."""
    checks = list(HealthCheck)
    return settings(
        max_examples=count, derandomize=True, deadline=None, suppress_health_check=checks
    )


def described(mesh_shape, shape, placements):
    """A spec on a mesh that has the axes a, b, c and no ranks behind it."""
    names, ranks = tuple("abc"[: len(mesh_shape)]), tuple(range(math.prod(mesh_shape)))
    mesh = Mesh(tuple(mesh_shape), names, ranks, (0,) * len(names))
    return Spec(mesh, *resolve(mesh, placements, shape), dense_strides(shape), torch.float32)


def held(dims, coordinate):
    """The row-major numbers of the elements that a rank holds, or of all for None."""
    factors = [f for dim in dims for f in dim]
    spans = [f.span(coordinate) if coordinate else range(f.size) for f in factors]
    sizes, lengths = [f.size for f in factors], iter(map(len, spans))
    found = torch.arange(math.prod(sizes)).view(sizes)[tuple(slice(s.start, s.stop) for s in spans)]
    return found.reshape([math.prod(next(lengths) for _ in dim) for dim in dims])


def random_spec(rng):
    mesh_shape, shape = list(rng.choice(MESHES).values()), random_shape(rng)
    return described(mesh_shape, shape, random_placements(rng, shape, mesh_shape))


def random_shape(rng):
    ndim = rng.choice([0, 1, 1, 2, 2, 2, 2, 3, 3, 3, 4])
    sizes = [1, 2, 3, 4, 4, 5, 6, 6, 7, 8] if ndim < 3 else [1, 2, 2, 3, 3, 4, 5, 6]
    return [rng.choice(sizes) if rng.random() > 0.02 else 0 for _ in range(ndim)]


def random_placements(rng, shape, mesh_shape, dtype=torch.float32):
    """Balanced, ceil, ragged, blocked and nested shards, and reductions of every kind."""
    reductions = rng.choice([["sum"], ["sum"], ["sum", "avg"], ["max"], ["min"], ["product"]])
    if not dtype.is_floating_point:
        reductions = [op for op in reductions if op != "avg"]
    if dtype.is_complex:
        reductions = ["sum"]
    found = [
        Partial(rng.choice(reductions)) if rng.random() < 0.4 else Replicate() for _ in mesh_shape
    ]
    dims = [rng.randrange(len(shape)) if shape and rng.random() < 0.65 else None for _ in found]
    for d, size in enumerate(shape):
        axes = [axis for axis, chosen in enumerate(dims) if chosen == d]
        rng.shuffle(axes)
        blocks = rng.choice([n for n in (1, 1, 1, 1, 2, 3) if size % n == 0])
        for order, axis in enumerate(axes):
            options = {"blocks": blocks, "order": order}
            if order == 0 and rng.random() < 0.2:
                options["sizes"] = random_sizes(rng, size // blocks, mesh_shape[axis])
            elif rng.random() < 0.2:
                options["split"] = "ceil"
            found[axis] = Shard(d, **options)
    return found


def random_sizes(rng, total, count):
    cuts = sorted(rng.randint(0, total) for _ in range(count - 1))
    return [b - a for a, b in itertools.pairwise([0, *cuts, total])]
