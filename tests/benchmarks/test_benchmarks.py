import shutil
from xml.etree import ElementTree

import pytest
import torch
import torch.distributed as dist
from expecttest import assert_expected_inline

import meters
import report
import sizes
import steps
from cases import CASES
from harness import ROOT, python, torchrun
from llama import Llama

# Made-up figures, for the formatting alone.
STEP = {"plain": 400.0, "hand": 100.0, "torch": 200.0, "ours": 120.0}
RESULTS = {
    "conditions": "Somewhere.",
    "ranks": 4,
    "warm": {"`a < b`": {"plain": 1.0, "torch": 8.0, "ours": 2.0}},
    "python": {"`a < b`": {"torch": 16.0, "ours": 18.0}},
    "first": {"8 ranks": {"torch": 10.0, "ours": 0.5}},
    "time": {
        "data parallel": {**STEP, "ours": 250.0},
        "fully sharded": {"plain": 400.0, "torch": 200.0, "ours": 202.0},
        "tensor parallel": STEP,
        "generation": STEP,
    },
    "scaling": {"Llama": {"plain": 10.0, "4": 12.0, "16": 12.0}},
    "overlap": {"used at once": {"waits": 9.0, "ours": 10.0}},
    "traffic": {"tensor parallel": {"hand": 50.0, "torch": 60.0, "ours": 51.0}},
}


@pytest.mark.promise
def test_the_contenders_agree_and_we_need_no_more_bytes_than_an_expert(gloo):
    def body(mesh):
        cases = [steps.resized(c, sizes.TINY) for c in CASES if c.name == "tensor parallel"]
        found = steps.times(cases, "cpu") | steps.footprints(cases, "cpu")
        return {kind: dict(table["tensor parallel"]) for kind, table in found.items()}

    found = gloo(body)[0]
    assert list(found["time"]) == ["plain", "hand", "torch", "ours"]
    assert (
        found["collectives"]["hand"] == 7
    )  # four in the layer, one for the head, two for the loss
    assert found["traffic"]["ours"] == pytest.approx(found["traffic"]["hand"], rel=0.05)


@pytest.mark.promise
def test_the_meters_read_known_amounts(gloo):
    def body(mesh):
        data = torch.ones(2**18)
        before = meters.bytes_sent()
        count = meters.count_collectives(lambda: [dist.all_reduce(data) for _ in range(2)])
        dist.barrier()
        sent = meters.bytes_sent() - before
        before = meters.memory_in_use("cpu")
        return count, sent, meters.peak_memory(lambda: torch.ones(2**24), "cpu") - before

    count, sent, peak = gloo(body)[0]
    assert count == 2
    assert sent == pytest.approx(2 * 1.5 * 2**20, rel=0.05)  # a ring of four sends 2 * 3/4
    assert peak == pytest.approx(2**26, rel=0.05)


@pytest.mark.parametrize("ranks", [1, 2, 4, 8])
def test_a_larger_device_gets_a_larger_model_that_its_ranks_divide(ranks):
    found = [sizes.filling(gigabytes << 30, ranks, torch.bfloat16) for gigabytes in (8, 24, 80)]
    assert found[0].parameters < found[1].parameters < found[2].parameters
    for size in found:
        config = size.config
        counts = size.batch, config.width // config.head_size, config.hidden, config.vocabulary
        assert not any(count % ranks for count in counts)
    with torch.device("meta"):
        assert sum(x.numel() for x in Llama(found[0].config).parameters()) == found[0].parameters


def test_the_report_shows_rates_and_names_what_we_lose():
    sections = report.sections(RESULTS)
    assert_expected_inline(
        sections["steps"] + "\n\n" + sections["losses"],
        """\
| Step time, ms | One device | By hand | torch | Ours | Ours / By hand | Ours / torch |
| --- | --: | --: | --: | --: | --: | --: |
| data parallel | 400 | 100 | 200 | 250 | 2.50 | 1.25 |
| fully sharded | 400 |  | 200 | 202 |  | 1.01 |
| tensor parallel | 400 | 100 | 200 | 120 | 1.20 | 0.60 |

| Tokens per second | One device | By hand | torch | Ours | Ours / By hand | Ours / torch |
| --- | --: | --: | --: | --: | --: | --: |
| generation | 40 | 160 | 80 | 133 | 0.83 | 1.67 |

| Sent by all ranks, MB | By hand | torch | Ours | Ours / By hand | Ours / torch |
| --- | --: | --: | --: | --: | --: |
| tensor parallel | 50 | 60 | 51 | 1.02 | 0.85 |

Figures that are more than 2% worse than torch's:

- data parallel: 1.25x the time of DDP
- without native replay: 1 of the 1 warm calls""",
    )


def test_a_ratio_is_the_median_of_the_rounds_with_its_quartiles():
    spreads = meters.spreads({"ours": [2, 6, 4, 40, 10], "torch": [2, 2, 2, 8, 2.5]})
    results = {"time": {"2-D": {"ours": 6.0, "torch": 2.0}}, "time spreads": {"2-D": spreads}}
    assert "| 3.00 (2.00-4.00) |" in report.sections({"conditions": "", **results})["steps"]


def test_writing_refreshes_every_marked_region_and_nothing_else(tmp_path):
    pages = ["README.md", "docs/performance.md"]
    (tmp_path / "docs").mkdir()
    for page in pages:
        shutil.copy(ROOT / page, tmp_path / page)
    report.write(RESULTS, tmp_path)
    readme, manual = ((tmp_path / page).read_text("utf-8") for page in pages)
    assert "A warm op takes 2.0x" in readme
    assert all(text in manual for text in report.sections(RESULTS).values())
    for page, new in zip(pages, (readme, manual), strict=True):
        old = (ROOT / page).read_text("utf-8")
        assert report.REGION.sub("", new) == report.REGION.sub("", old)
    assert "a < b" in ElementTree.parse(tmp_path / "docs/overhead.svg").getroot().itertext()


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_every_benchmark_runs():
    output = python(ROOT / "benchmarks/run.py", "--tiny", timeout=880).stdout
    for name in ("Ours in Python", "First `mm`", "Gather", *report.STEP_TITLES.values()):
        assert f"| {name}" in output
    for case in CASES:
        assert output.count(f"| {case.name} |") == (2 if case.compiled else 4)


@pytest.mark.slow
@pytest.mark.parametrize(("script", "row"), [("checks", "inputs"), ("pipeline", "1f1b")])
def test_the_separate_benchmarks_run(script, row):
    assert f"| {row} |" in torchrun(ROOT / f"benchmarks/{script}.py", "--tiny", ranks=2).stdout


@pytest.mark.slow
def test_the_host_time_of_steps_is_measured():
    assert "| Llama, padded |" in python(ROOT / "benchmarks/host_steps.py", "--tiny").stdout
