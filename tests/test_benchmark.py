"""The benchmark's own measurements, checks and tables."""

import argparse
import sys
import time

import benchmark
import pytest
import report
import torch
from benchmarking import matrices, models
from benchmarking.cells import OURS, Cell, read_cells
from benchmarking.jobs import model_job
from benchmarking.measure import Job, first_call
from benchmarking.problem import Problem
from benchmarking.records import Record, write_records

import torchkernels as tk

CPU = torch.device("cpu")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The benchmark reads its memory from /proc.")


@pytest.fixture(autouse=True)
def no_collections(monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)  # Each takes long among all that the tests have imported.


def run(cell, patience=0):
    return benchmark.run(cell, argparse.Namespace(device=CPU, data=None, seconds=0.001, patience=patience))[OURS]


def test_memory_shows_though_the_allocator_kept_that_of_the_last_call():
    job = Job(lambda _: [torch.ones(2**14) for _ in range(256)], lambda _: {})  # 16 MiB, in parts that malloc keeps.
    for _ in range(3):
        assert 12 < first_call(job, CPU)["peak_mib"] < 24


def test_compiling_is_timed_apart_even_if_nothing_is_repeated(monkeypatch):
    delays = iter([0.3, 0])
    job = Job(lambda _: time.sleep(next(delays)), lambda _: {"error": 0})
    monkeypatch.setattr(matrices, "matrix_job", lambda *_: job)
    result = run(Cell(group="", n=1, peers=()))
    assert result["ms"] < 100 < result["compile_ms"]


def test_parameters_move_between_timed_steps():
    job = model_job(Problem(Cell(group="", work="step", n=20), None, CPU), OURS)
    first, second = (job.prepare().kernel.raw_outputscale.item() for _ in range(2))
    assert abs(first - second) == pytest.approx(models.ADAM_RATE)


@pytest.mark.parametrize(
    "fields",
    [
        {"work": "product"},
        {"work": "step", "batch": 2},
        {"work": "step", "model": "SVGP"},
        {"work": "predict", "m": 10},
        {"work": "fit"},
        {"work": "posterior", "m": 100},
    ],
    ids=str,
)
def test_a_wrong_kernel_is_noticed(fields, monkeypatch):
    cell = Cell(group="", n=40, d=2, peers=(), **fields)
    assert run(cell)["accurate"]
    monkeypatch.setattr(tk, "MaternKernel", lambda nu, right=tk.MaternKernel, **options: right(0.5, **options))
    assert not run(cell)["accurate"]


def test_only_the_latest_run_goes_unmarked_and_slower_cells_are_listed(tmp_path):
    (tmp_path / "configs").mkdir()
    (tmp_path / "docs/records").mkdir(parents=True)
    for name in ("gpu", "cpu"):
        (config := tmp_path / f"configs/benchmark_{name}.toml").write_text('[[cells]]\ngroup = "a"\nn = [1, 2, 3]')
    days = ("2020-01-01", "2020-01-02", "2020-01-02")
    records = [
        Record(cell, {OURS: {"ms": cell.n}, "stock": {"ms": 2}, "keops": {"ms": 9}}, day)
        for cell, day in zip(read_cells(config), days, strict=True)
    ]
    write_records(tmp_path / "docs/records/cpu.json", {}, records)
    tables = report.Report(tmp_path)
    assert ["older" in line for line in tables.cells("a").splitlines()[2:]] == [True, False, False]
    assert tables.shortfalls().splitlines()[2:] == ["| CPU `a` | 1 of 3 | N=3 | **0.67×**, 1 ms behind GPyTorch |"]


def test_all_pages_match_the_records_and_every_group_has_a_table():
    tables, pages = report.Report(), [path.read_text() for path in report.PAGES]
    assert [tables.filled(page) for page in pages] == pages
    markers = " ".join(line for page in pages for line in page.splitlines() if line.startswith("<!--"))
    assert {*tables.groups("CPU"), *tables.groups("GPU")} <= set(markers.split())
