"""The rules of the accelerators' attention kernels, on CPU stand-ins with the same results' shapes.

torch's own derivative formulas call the backward stand-ins, so the arguments are the real ones.
"""

import pytest
import torch
import torch.nn.functional as F

import hyper_dtensor as hd
from family_cases import real
from harness import assert_like_one_device
from hyper_dtensor.rules.schema import schema_of

pytestmark = pytest.mark.filterwarnings("error::hyper_dtensor.errors.FallbackWarning")
aten = torch.ops.aten

KERNELS = {
    "flash_attention": lambda op, q, k, v, bias, **options: op(q, k, v, **options),
    "efficient_attention": lambda op, *args, **options: op(*args, True, **options),
    "cudnn_attention": lambda op, *args, **options: op(*args, True, **options),
    "fused_attention_overrideable": lambda op, *args, **options: op(*args, **options),
}


def scores(named):
    query, groups = named["query"], named["query"].shape[1] // named["key"].shape[1]
    assert query.numel(), "a real kernel can't launch an empty grid"
    key, value = (named[name].repeat_interleave(groups, 1) for name in ("key", "value"))
    found = query @ key.mT * query.shape[-1] ** -0.5
    if named.get("attn_bias") is not None:
        found = found + named["attn_bias"]
    if named["is_causal"]:
        found = found.masked_fill(torch.ones(found.shape[2:]).triu(1).bool(), -torch.inf)
    return found, key, value


def on_meta(op, args, kwargs):
    return op(*(x.to("meta") if torch.is_tensor(x) else x for x in args), **kwargs)


def like(meta, values):
    return torch.empty_like(meta, device="cpu").copy_(values)


def forward(op, *args, **kwargs):
    named = schema_of(op).bind(args, kwargs)
    (out, lse, *rest), (found, _, value) = on_meta(op, args, kwargs), scores(named)
    total = F.pad(found.logsumexp(-1), (0, lse.shape[2] - found.shape[2]))
    rest = [torch.zeros_like(x, device="cpu") if torch.is_tensor(x) else x for x in rest]
    lse = like(lse, total.view(lse.shape)) if named.get("compute_log_sumexp", True) else None
    return like(out, found.softmax(-1) @ value), lse, *rest


def backward(op, grad, *args, **kwargs):
    named = schema_of(op).bind((grad, *args), kwargs)
    found, key, value = scores(named)
    assert (named.get("max_q"), named.get("max_k")) in [(None, None), found.shape[2:]]
    weights = (found - named["logsumexp"].flatten(2)[..., : found.shape[2], None]).exp()
    slope = weights * (grad @ value.mT - (grad * named["out"]).sum(-1, keepdim=True))
    scaled, groups = slope * grad.shape[-1] ** -0.5, (named["key"].shape[1], -1)
    keys = [
        (x.unflatten(1, groups).sum(2)) for x in (scaled.mT @ named["query"], weights.mT @ grad)
    ]
    metas = on_meta(op, (grad, *args), kwargs)
    return tuple(
        None if meta is None else like(meta, values.sum_to_size(meta.shape))
        for meta, values in zip(metas, [scaled @ key, *keys, slope], strict=False)
    )


@pytest.fixture(scope="module", autouse=True)
def _stand_ins():
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name in KERNELS:
            for suffix, kernel in (("", forward), ("_backward", backward)):
                op = getattr(aten, f"_scaled_dot_product_{name}{suffix}").default
                library.impl(op, lambda *a, op=op, f=kernel, **k: f(op, *a, **k), "CPU")
        yield


@pytest.mark.parametrize(
    ("shape", "layout", "has_bias"),
    [
        ((3, 4, 5, 8), ("x", "y", None, None), True),
        ((1, 4, 5, 8), ("x", "y", None, None), False),  # some ranks have no batch
        ((2, 4, 5, 8), ("x", None, "y", None), True),
        ((1, 2, 9, 8), (None, None, ("x", "y"), None), False),  # a ring, where the kernel allows
    ],
)
@pytest.mark.parametrize("name", KERNELS)
def test_values_and_gradients(name, shape, layout, has_bias):
    op = getattr(aten, f"_scaled_dot_product_{name}")
    if name == "fused_attention_overrideable" and torch.__version__ < "2.12":
        pytest.skip("the stand-in takes its shapes from a meta kernel that this torch lacks")
    key_shape = shape if name == "efficient_attention" else (shape[0], shape[1] // 2, *shape[2:])
    inputs = [(real(*s, dtype=torch.float32), layout) for s in (shape, key_shape, key_shape)]
    bias = torch.randn(1, *shape[1:3], shape[2]).expand(shape[0], -1, -1, -1) if has_bias else None
    if has_bias and name == "efficient_attention":
        bias = (bias.clone().requires_grad_(), (None,) * 4)

    def program(*args):
        return KERNELS[name](op, *args, is_causal=not has_bias)[0]

    def body(mesh):
        for _ in range(2):  # the second call is replayed
            out = assert_like_one_device(program, mesh, *inputs, bias, atol=1e-5, rtol=1e-4)
            assert out.placements == hd.distribute_tensor(inputs[0][0], mesh, layout).placements

    hd.simulate(body, x=2, y=2)


@pytest.mark.parametrize(
    "layout", [(None, None, "x", None), (None, None, None, "x"), ("x", None, None, None)]
)
def test_a_mask_that_moves_keeps_its_rows_aligned(layout, monkeypatch):
    def program(x, mask):
        padded = F.pad(mask, (0, 6))[..., :10].expand(2, 4, 10, 10)  # as torch prepares it
        return aten._scaled_dot_product_efficient_attention(x, x, x, padded, True)[0]

    def spy(named, inner=scores):
        strides.extend(named["attn_bias"].stride()[:3])
        return inner(named)

    def body(mesh):
        x = torch.randn(2, 4, 10, 8, requires_grad=True), (None, "x", None, None)
        mask = torch.randn(2, 1, 10, 10), layout
        assert_like_one_device(program, mesh, x, mask, atol=1e-5, rtol=1e-4)

    strides = []
    monkeypatch.setitem(globals(), "scores", spy)
    hd.simulate(body, x=2)
    assert strides and not any(stride % 8 for stride in strides)


def test_inference_without_a_logsumexp():
    def body(mesh):
        x = (torch.randn(2, 4, 5, 8), ("x", "y", None, None))
        for _ in range(3):
            assert_like_one_device(
                lambda x: aten._scaled_dot_product_cudnn_attention(x, x, x, None, False)[0], mesh, x
            )

    hd.simulate(body, x=2, y=2)
