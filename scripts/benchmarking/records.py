"""The benchmark's results, as files keep them and as tables show them."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from .cells import OURS, Cell

Result = dict[str, Any] | str
"""A library's figures, or why it has none."""


class Record(NamedTuple):
    cell: Cell
    results: dict[str, Result]
    day: str = ""
    """When its run began. All that is measured on one day counts as one run."""

    @property
    def ours(self) -> dict[str, Any]:
        return found if isinstance(found := self.results.get(OURS), dict) else {}

    @property
    def failed(self) -> bool:
        return not self.ours.get("accurate", True) or str(self.results.get(OURS)).startswith("failed")

    @property
    def fastest_peer(self) -> str | None:
        times = {name: found["ms"] for name, found in self.results.items() if name != OURS and isinstance(found, dict)}
        return min(times, key=times.get, default=None)

    @property
    def ratio(self) -> float | None:
        """The fastest peer's time over ours."""
        return self.results[self.fastest_peer]["ms"] / self.ours["ms"] if self.fastest_peer and self.ours else None


def read_records(path: Path, cells: list[Cell]) -> tuple[dict[str, Any], dict[Cell, Record]]:
    """The machine, and a record for each of `cells`. One that was never measured has no results."""
    stored = json.loads(path.read_text()) if path.exists() else {"machine": {}, "records": []}
    entries = {Cell(**entry.pop("cell")): entry for entry in stored["records"]}
    nothing = {"results": {}}
    return stored["machine"], {cell: Record(cell, **entries.get(Cell(**cell.workload()), nothing)) for cell in cells}


def write_records(path: Path, machine: dict[str, Any], records: list[Record]) -> None:
    def line(record: Record) -> str:
        exact = json.dumps(record.results)
        results = json.loads(exact, parse_float=lambda text: float(f"{float(text):.5g}"))
        return json.dumps({"cell": record.cell.workload(), "day": record.day, "results": results})

    lines = ",\n".join(line(record) for record in records if record.results)
    draft = path.with_suffix(".draft")  # An interrupted run leaves a whole file.
    draft.write_text(f'{{"machine": {json.dumps(machine)},\n"records": [\n{lines}\n]}}\n')
    draft.replace(path)


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.5 else f"{value:.3g}" if value >= 9.95 else f"{value:.2g}"


def describe(cell: Cell) -> str:
    given = cell.workload()
    words = [given[name] for name in ("work", "model", "kernel", "data", "dtype") if name in given]
    words += [word for word, holds in (("fitted", cell.fitted), ("reused", cell.reuse)) if holds]
    words += {"none": [], "parameters": ["backward"], "all": ["backward in all"]}[cell.backward]
    sizes = {"n": "N={:,}", "m": "M={:,}", "inducing": "{:,} inducing", "batch": "batch={:,}", "lengthscale": "ℓ={:,g}"}
    sizes |= {"d": "d={}", "columns": "{} draws" if cell.work in ("prior", "posterior", "paths") else "{} col."}
    return ", ".join(words + [form.format(given[name]) for name, form in sizes.items() if name in given])


def answer(result: dict[str, Any]) -> str:
    """How good a library's answer was."""
    errors = [
        f"{value:.0e}".replace("e-0", "e-") if 0 < value < 0.1 else number(value)
        for name, value in result.items()
        if name.endswith("error")
    ]
    scores = [form.format(result[name]) for name, form in _SCORES.items() if name in result]
    return ", ".join(filter(None, [" / ".join(errors), *scores]))


_SCORES = {"loss": "loss {:.3f}", "rmse": "RMSE {:.3g}"}
