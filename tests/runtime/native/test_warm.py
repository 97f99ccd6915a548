"""A warm plan gives what a cold one gives, and native replay runs it without Python."""

import threading

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.utils._python_dispatch import TorchDispatchMode

import hyper_dtensor as hd
from harness import assert_like_one_device
from hyper_dtensor.runtime import native, tensor
from hyper_dtensor.runtime.observe import observers
from llama import Config, Llama, next_token_loss

ROWS, WHOLE = ("x", None), (None, None)


def in_place(x, y, w):
    return x.clone().add_(y, alpha=2).mul_(0.5)


def foreach(x, y, w):
    targets = [x.clone(), w.clone()]
    torch._foreach_addcmul_(targets, [y, w], [y, w], value=3)
    return torch._foreach_sqrt(torch._foreach_abs(targets))


def without_autograd(x, y, w):
    with torch.inference_mode():
        return F.linear(x, w).reshape(len(x), -1, 2).softmax(-1)


PROGRAMS = {
    "scalars": lambda x, y, w: (x + 1, x * 2.5, x / 3, x**2, x > 0, x + True),
    "views": lambda x, y, w: (x.t(), x[:, 1:3], x[1:], x.view(-1, 2, 3), x[:, 2], x.detach()),
    "view lists": lambda x, y, w: (x.chunk(4, 1), x.unbind(1), x[:, :1].expand(-1, 3)),
    "lists": lambda x, y, w: (torch.cat((x, y), 1), torch.stack((x, y), 2)),
    "several outputs": lambda x, y, w: (x.max(1), x.sort(1), F.layer_norm(x, (6,), w[0], w[1])),
    "plain operands": lambda x, y, w: x * torch.arange(6.0) + torch.ones(x.shape),
    "sliced operand": lambda x, y, w: x + w[:1].expand(len(x), -1),
    "sum and a whole term": lambda x, y, w: x.sum(0) + w[0],
    "sizes": lambda x, y, w: (x.new_ones(3), torch.zeros_like(x), x.repeat(1, 2)),
    "strings": lambda x, y, w: (F.gelu(x, approximate="tanh"), x.div(y, rounding_mode="floor")),
    "products": lambda x, y, w: (F.linear(x, w, w[:, 0]), x.t() @ y),
    "in place": in_place,
    "foreach": foreach,
    "inference mode": without_autograd,
}


@pytest.mark.parametrize("rows", [7, 2])
@pytest.mark.parametrize("name", PROGRAMS)
def test_warm_ops_give_one_devices_results(name, rows):
    def body(mesh):
        for _ in range(3):
            x, y, w = torch.randn(rows, 6), torch.randn(rows, 6), torch.randn(4, 6)
            assert_like_one_device(PROGRAMS[name], mesh, (x, ROWS), (y, ROWS), (w, WHOLE))

    hd.simulate(body, x=3)


@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.native
def test_warm_ops_do_not_enter_python(name):
    def body(mesh):
        x, y = (hd.randn(6, 6, device_mesh=mesh, placements=ROWS) for _ in range(2))
        w = hd.randn(4, 6, device_mesh=mesh)
        PROGRAMS[name](x, y, w)
        before = hd.replay_stats()
        PROGRAMS[name](x, y, w)
        after = hd.replay_stats()
        assert after.hits > before.hits
        assert (after.misses, after.plans) == (before.misses, before.plans)

    hd.simulate(body, x=3)


@pytest.mark.native
def test_a_warm_transformer_step_enters_python_only_to_communicate(monkeypatch):
    state, real = threading.local(), tensor.dispatch

    class Count(observers.Observer):
        def collective(self, cause, steps):
            state.collectives += 1

    def spy(op, args, kwargs):
        before = state.collectives
        state.depth += 1
        result = real(op, args, kwargs)
        state.depth -= 1
        if not state.depth and state.collectives == before:
            state.quiet.append(str(op))
        return result

    def body(mesh):
        state.collectives, state.depth, state.quiet = 0, 0, []
        plan = {
            "*.{query,key,value,gate,up}.weight": ("tp", None),
            "*.{out,down}.weight": (None, "tp"),
        }
        model = hd.shard_module(Llama(Config(32, 16, 24, 4, 2, 8)), mesh, plan)
        optimizer = torch.optim.AdamW(model.parameters())
        tokens = hd.distribute_tensor(torch.randint(32, (4, 9)), mesh, ("dp", None))
        for _ in range(3):
            state.quiet.clear()
            with observers.observing(Count()):
                next_token_loss(model, tokens).backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                optimizer.zero_grad()
        return state.quiet

    monkeypatch.setattr(tensor, "dispatch", spy)
    assert hd.simulate(body, dp=2, tp=2) == [[]] * 4


def test_tables_of_one_shape_get_gradients_that_fit_their_own_layouts():
    def body(mesh):
        tokens = torch.tensor([0, 5, 5])
        for layout in (WHOLE, ROWS) * 2:
            table = hd.ones(6, 2, device_mesh=mesh, placements=layout, requires_grad=True)
            rows = []
            table.register_hook(lambda grad, rows=rows: rows.append(len(grad.to_local())))
            F.embedding(tokens, table).backward(hd.ones(3, 2, device_mesh=mesh))
            assert rows == [len(table.to_local())]
            assert table.grad[:, 0].tolist() == [1, 0, 0, 0, 0, 2]

    hd.simulate(body, x=2)


def test_bad_arguments_to_warm_ops_raise_what_one_device_raises():
    # Each pair has one cache key, and differs in a value that only the kernel sees.
    uses = [
        (lambda x, n: x.int() ** n, 2, -1),
        (lambda x, n: x.half().fill_(n), 1.0, 1e30),
        (lambda x, n: x.index_select(1, torch.tensor([n])), 1, 2**40),
        (lambda x, n: x.gather(1, torch.full((4, 1), n)), 1, -7),
        (lambda x, device: x + torch.ones(4, 3, device=device), "cpu", "meta"),
    ]

    def body(mesh):
        x = hd.ones(4, 3, device_mesh=mesh, placements=ROWS)
        for use, good, bad in uses:
            for _ in range(2):
                assert use(x, good).tolist() == use(torch.ones(4, 3), good).tolist()
            with pytest.raises(Exception) as plain:
                use(torch.ones(4, 3), bad)
            with pytest.raises(plain.type):
                use(x, bad)

    hd.simulate(body, x=2)


def test_a_warm_write_still_counts_for_autograd():
    def body(mesh):
        for _ in range(3):
            x = hd.randn(4, device_mesh=mesh, placements=("x",), requires_grad=True)
            scale = hd.ones(4, device_mesh=mesh, placements=("x",))
            for write in (lambda t: t.add_(1), lambda t: torch._foreach_add_([t], 1)):
                loss = (x * scale).sum()
                write(scale)
                with pytest.raises(RuntimeError, match="inplace"):
                    loss.backward()
            with pytest.raises(RuntimeError, match="leaf"):
                x.add_(1)
            with torch.inference_mode():
                frozen = scale + 1
            with pytest.raises(RuntimeError, match="nference"):
                frozen.add_(1)

    hd.simulate(body, x=2)


def test_warm_ops_keep_autocast_and_forward_derivatives():
    def program(x, w):
        plain = x @ w
        with torch.autocast("cpu", torch.bfloat16):
            rounded = x @ w
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(forward_ad.make_dual(x, x * 2).sin()).tangent
        return plain, rounded, x.sin(), tangent

    def body(mesh):
        for _ in range(3):
            assert_like_one_device(program, mesh, (torch.randn(4, 3), ROWS), (torch.eye(3), WHOLE))

    hd.simulate(body, x=1)


def test_a_remembered_sum_is_used_until_the_next_write():
    def program(x):
        total = x.sum(0)
        seen = [total.sin(), total[1:].cos(), total.view(2, 3).exp()]
        total[2:].mul_(2)
        return [*seen, total.sin(), total[1:].cos()]

    def body(mesh):
        for _ in range(3):
            with hd.explain() as report:
                x = hd.randn(5, 6, device_mesh=mesh, placements=ROWS)
                program(x)
            assert len(report.collectives) == 2
            assert_like_one_device(program, mesh, (torch.randn(5, 6), ROWS))

    hd.simulate(body, x=2)


def test_modes_and_other_subclasses_still_see_warm_ops():
    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.op = op
            return op(*args, **kwargs or {})

    class Other(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
            return torch.full((4,), 7.0)

    def body(mesh):
        x, other = hd.ones(4, device_mesh=mesh), torch.Tensor._make_wrapper_subclass(Other, (4,))
        for _ in range(3):
            assert (x + x).tolist() == (torch.ones(4) + x).tolist() == [2] * 4
            assert (other + x).tolist() == [7] * 4
            with Log() as log:
                x + x
            assert log.op is torch.ops.aten.add.Tensor

    hd.simulate(body, x=1)


@pytest.mark.native
def test_the_native_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(native, "MAX_RECIPES", 8)

    def body(mesh):
        for size in range(1001, 1040):
            x = hd.ones(size, device_mesh=mesh, placements=("x",))
            assert x.neg().neg().neg().sum().item() == -size
            assert native.extension.size() <= 8

    hd.simulate(body, x=1)


def test_threads_share_tensors_and_plans():
    def body(mesh):
        w = hd.randn(6, 6, device_mesh=mesh, placements=ROWS)
        whole, results = w.full_tensor(), {}

        def work(k):
            for n in range(1, 60):
                x = w[:, : 1 + n % 6].detach().requires_grad_()
                results[k, n] = torch.autograd.grad((x * k).sin(), x, torch.ones_like(x))[0]

        threads = [threading.Thread(target=work, args=(k,)) for k in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
        assert len(results) == 4 * 59
        for (k, n), got in results.items():
            torch.testing.assert_close(got.full_tensor(), (whole[:, : 1 + n % 6] * k).cos() * k)

    hd.simulate(body, x=1)
