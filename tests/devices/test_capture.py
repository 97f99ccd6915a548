"""A device graph's replay writes shards with no op. Here a stand-in does that on the CPU."""

import torch

import hyper_dtensor as hd
from hyper_dtensor.runtime import dispatch
from hyper_dtensor.runtime.aliasing import capture


class Graph:
    def capture_begin(self):
        pass

    def capture_end(self):
        pass

    def reset(self):
        pass


capture.follow(Graph, dispatch.count_ops)


def replay(x, value):
    x._local.data.fill_(value)


def test_results_are_read_afresh_after_each_replay():
    def body(mesh):
        x, graph = hd.ones(4, 2, device_mesh=mesh, placements=("x", None)), Graph()
        graph.capture_begin()
        total, doubled = x.sum(0), x * 2
        graph.capture_end()
        row = doubled[3]
        for value in (3, 5):
            replay(total, value), replay(doubled, value)
            assert total.tolist() == total.abs().tolist() == [2 * value] * 2
            assert row.tolist() == [value] * 2

    hd.simulate(body, x=2)


def test_other_tensors_still_remember_their_reductions():
    def body(mesh):
        x, graph = hd.ones(4, device_mesh=mesh, placements=("x",)), Graph()
        earlier = x.sum()
        graph.capture_begin()
        torch.ones(1).sin()
        graph.capture_end()
        with hd.explain() as report:
            earlier.item(), earlier.item()
        return len(report.collectives)

    assert hd.simulate(body, x=2) == [1, 1]
