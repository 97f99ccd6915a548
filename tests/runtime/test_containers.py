import contextlib
import dataclasses

import pytest
import torch

from hyper_dtensor.runtime.core.containers import Substitution


@contextlib.contextmanager
def substituted(fn, value):
    substitution = Substitution(fn)
    try:
        yield substitution.apply(value)
    finally:
        substitution.restore()
    substitution.keep_writes()


@dataclasses.dataclass
class Cache:
    keys: torch.Tensor


def test_containers_stay_the_callers_and_keep_what_was_stored():
    x, y = torch.ones(2), torch.zeros(2)
    pair, cache = (x, y), Cache(x)
    inner = [x, pair]
    outer = {"inner": inner, "again": inner, "cache": cache}
    with substituted(torch.Tensor.double, (outer, x)) as (seen, new):
        assert seen is outer and outer["inner"] is inner and outer["cache"] is cache
        assert new.dtype == torch.float64 and new is inner[0] is inner[1][0] is cache.keys
        inner.insert(0, stored := new + 1)
        outer["moved"] = outer.pop("cache")
    assert [id(each) for each in inner] == [id(stored), id(x), id(pair)]
    assert outer["moved"].keys is x


def test_an_exception_restores_them():
    given = [x := torch.ones(2)]
    with pytest.raises(KeyboardInterrupt), substituted(torch.Tensor.double, given):
        raise KeyboardInterrupt
    assert given[0] is x


def test_a_write_reaches_the_original_and_the_rest_keeps_its_precision():
    x = torch.full((2,), 1 / 3)
    with substituted(torch.Tensor.bfloat16, x) as low:
        low[0] = 2
    assert torch.equal(x, torch.tensor([2, 1 / 3]))
