"""Checks of every collective against torch on one device, shared by all backends' tests."""

import functools

import torch

from hyper_dtensor.comm import device_of, group_of, mesh_of

INTEGERS = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
COMPLEX = [torch.complex64, torch.complex128]
UNUSUAL = [torch.float8_e4m3fn, torch.float8_e5m2, torch.uint16, torch.uint32, torch.uint64]
DTYPES = INTEGERS + FLOATS + COMPLEX + UNUSUAL
STEPS = {"sum": torch.add, "product": torch.mul, "max": torch.maximum, "min": torch.minimum}


def size_patterns(count):
    """Even, nearly even, all on one member, and nothing at all."""
    return [[3] * count, [3] * (count - 1) + [2], [0] * (count - 1) + [5], [0] * count]


def data(member, count, dtype):
    """Small whole numbers, so that every order of reduction gives the same bits."""
    generator = torch.Generator().manual_seed(hash(member))
    low, high = (-1, 2) if dtype.is_signed else (0, 2 if dtype == torch.bool else 4)
    real, imaginary = torch.randint(low, high, (2, count), generator=generator)
    return (real + 1j * imaginary if dtype.is_complex else real).to(dtype)


def reduced(pieces, op):
    dtype = pieces[0].dtype
    wide = [piece.to(torch.complex128 if dtype.is_complex else torch.float64) for piece in pieces]
    total = functools.reduce(STEPS.get(op, torch.add), wide)
    return (total / len(pieces) if op == "avg" else total).to(dtype)


def same(got, want):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    wide = torch.complex128 if want.is_complex() else torch.float64
    torch.testing.assert_close(got.cpu().to(wide), want.to(wide), rtol=0, atol=0, equal_nan=True)


def check_moves(device_mesh, axes, dtypes=DTYPES):
    mesh = mesh_of(device_mesh)
    group, device = group_of(mesh, axes), device_of(mesh)
    members, index = group.members, group.index
    for dtype in dtypes:
        for sizes in size_patterns(len(members)):
            pieces = [data(m, size, dtype) for m, size in zip(members, sizes, strict=True)]
            gathered = group.all_gather(pieces[index].to(device), sizes, "test")
            sent = [data(member, sum(sizes), dtype) for member in members]
            flat = sent[index].to(device, copy=True)
            exchanged = group.all_to_all(flat, sizes, [sizes[index]] * len(members), "test")
            same(gathered.wait(), torch.cat(pieces))
            same(exchanged.wait(), torch.cat([t.split(sizes)[index] for t in sent]))
            same(flat, sent[index])
        flat = data(members[index], 3, dtype).to(device)
        assert group.broadcast(flat, len(members) - 1, "test").wait() is flat
        same(flat, data(members[-1], 3, dtype))


def check_reductions(device_mesh, axes, dtypes=DTYPES):
    mesh = mesh_of(device_mesh)
    group, device = group_of(mesh, axes), device_of(mesh)
    for dtype in dtypes:
        for op in ("sum", "avg", "product", *(() if dtype.is_complex else ("max", "min"))):
            if op == "avg" and dtype == torch.bool:
                continue
            for sizes in size_patterns(len(group.members)):
                terms = [data(member, sum(sizes), dtype) for member in group.members]
                want, flat = reduced(terms, op), terms[group.index].to(device, copy=True)
                scattered = group.reduce_scatter(flat, op, sizes, "test").wait()
                same(scattered, want.split(sizes)[group.index])
                same(flat, terms[group.index])
            for size in (7, 2**15 + 1):  # on both sides of gloo's `one_round_bytes`
                terms = [data(member, size, dtype) for member in group.members]
                flat = terms[group.index].to(device, copy=True)
                same(group.all_reduce(flat, op, "test").wait(), reduced(terms, op))


def check_extremes(device_mesh, axes):
    """NaN wins a min or a max on whichever member it is, and an average doesn't overflow."""
    mesh = mesh_of(device_mesh)
    group, device = group_of(mesh, axes), device_of(mesh)
    count, inf = len(group.members), float("inf")
    special = torch.tensor([float("nan"), -float("nan"), inf, -inf, -0.5, 2**-14])
    # Column (value, member) holds that value on that member, and -0.25 on the others.
    table = torch.where(torch.eye(count).bool()[:, None], special[:, None], -0.25).flatten(1)
    for dtype in FLOATS:
        for op in ("max", "min"):
            terms = table.to(dtype)
            want, flat = reduced(list(terms), op), terms[group.index].to(device, copy=True)
            got = group.reduce_scatter(flat, op, [len(special)] * count, "test").wait()
            same(got, want.chunk(count)[group.index])
            same(group.all_reduce(flat, op, "test").wait(), want)
    large = torch.full((2,), 60000, dtype=torch.float16)
    same(group.all_reduce(large.to(device, copy=True), "avg", "test").wait(), large)
    truth = group.all_reduce(torch.ones(2, dtype=torch.bool).to(device), "sum", "test").wait()
    assert truth.cpu().view(torch.uint8).tolist() == [1, 1]
