"""Redraws the tables in the README and docs/, and docs/images/speed.png, from the records in docs/records/.

A table stands between `<!-- name arguments -->` and `<!-- end -->`, where `name` is one of TABLES.
"""

import re
import statistics
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarking.cells import OURS, read_cells
from benchmarking.records import Record, Result, answer, describe, number, read_records
from matplotlib.figure import Figure

ROOT = Path(__file__).parents[1]
PRODUCTS = {
    "product": "Large products",
    "backward": "Their backward pass",
    "spatial": "Spatial data, short lengthscale",
    "dense": "Dense batches",
    "periodic": "Periodic kernels",
    "float64": "float64",
}
NAMES = {"stock": "GPyTorch", "keops": "KeOps", "gpboost": "GPBoost", "botorch": "BoTorch", "ciq": "`ciq_samples`"}


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows])


def duration(ms: float) -> str:
    return f"{number(ms)} ms" if ms < 999.5 else f"{number(ms / 1e3)} s"


def times(ratio: float | None) -> str:
    return "–" if ratio is None else f"**{ratio:.2g}×**" if is_slower(ratio) else f"{number(ratio)}×"


def is_slower(ratio: float | None) -> bool:
    return ratio is not None and round(ratio, 2) < 1


def outcome(result: Result | None, with_answer: bool = True) -> str:
    if not isinstance(result, dict):
        return "–" if result is None else result.partition(":")[0]
    return duration(result["ms"]) + (f" ({answer(result)})" if with_answer and answer(result) else "")


def shortfall(record: Record) -> str:
    if record.failed:
        return "**failed**"
    peer = record.fastest_peer
    gap = record.ours["ms"] - record.results[peer]["ms"]
    return f"{times(record.ratio)}, {duration(gap)} behind {NAMES.get(peer, peer)}"


class Report:
    """Each method that TABLES names returns Markdown."""

    def __init__(self, root: Path = ROOT) -> None:
        self.hardware: dict[str, dict[str, Any]] = {}
        self.records: dict[str, list[Record]] = {}
        for machine in ("CPU", "GPU"):
            cells = read_cells(root / f"configs/benchmark_{machine.lower()}.toml")
            self.hardware[machine], found = read_records(root / f"docs/records/{machine.lower()}.json", cells)
            self.records[machine] = list(found.values())
        self.latest = max(record.day for records in self.records.values() for record in records)

    def measured(self, machine: str, *groups: str) -> list[Record]:
        """Of all groups, if none is named."""
        chosen = (record for record in self.records[machine] if record.cell.group in groups or not groups)
        return [record for record in chosen if record.results]

    def groups(self, machine: str) -> list[str]:
        return list(dict.fromkeys(record.cell.group for record in self.records[machine]))

    def is_older(self, record: Record) -> bool:
        return not record.day or record.day < self.latest

    def marked(self, text: str, records: Iterable[Record]) -> str:
        return f"{text}, older" if any(map(self.is_older, records)) else text

    def jobs(self) -> str:
        rows = [
            [
                record.cell.headline,
                self.marked(machine, [record]),
                outcome(record.results[OURS]),
                f"{NAMES.get(peer, peer)}, {outcome(record.results[peer])}" if (peer := record.fastest_peer) else "–",
                times(record.ratio),
            ]
            for machine in self.records
            for record in self.measured(machine)
            if record.cell.headline
        ]
        return table(["Job", "On", "Ours (error)", "The fastest peer (error)", "Ratio"], rows)

    def products(self) -> str:
        def spread(records: list[Record]) -> str:
            if not (ratios := [record.ratio for record in records if record.ratio]):
                return "–"
            mean = statistics.geometric_mean(ratios)
            return self.marked(f"{times(mean)} ({times(min(ratios))} to {times(max(ratios))})", records)

        rows = [
            [label, *(spread(self.measured(machine, group)) for machine in self.records)]
            for group, label in PRODUCTS.items()
        ]
        return table(["Geometric mean (range)", *self.records], rows)

    def shortfalls(self) -> str:
        rows = []
        for machine in self.records:
            for group in self.groups(machine):
                records = self.measured(machine, group)
                slower = [record for record in records if is_slower(record.ratio)]
                worst = [min(slower, key=lambda record: record.ratio)] if slower else []
                for record in [record for record in records if record.failed] + worst:
                    where = self.marked(f"{machine} `{group}`", [record])
                    rows.append([where, f"{len(slower)} of {len(records)}", describe(record.cell), shortfall(record)])
        return table(["Group", "Slower cells", "The worst", "Ratio"], rows)

    def machines(self) -> str:
        rows = []
        for machine, hardware in self.hardware.items():
            missing = dict.fromkeys(f"`{record.cell.group}`" for record in self.records[machine] if not record.results)
            versions = ", ".join(f"{key} {value}".removeprefix("device ") for key, value in hardware.items())
            rows.append([machine, versions, ", ".join(missing) or "–"])
        return table(["Machine", "Hardware and versions", "Groups with cells that were never run"], rows)

    def cells(self, *groups: str) -> str:
        """A table for each machine, without the columns that would be empty."""
        tables = []
        for machine in self.records:
            if not (records := self.measured(machine, *groups)):
                continue
            all_older = all(map(self.is_older, records))
            rows = [self._row(record, [] if all_older else [record]) for record in records]
            peers = dict.fromkeys(NAMES.get(name, name) for each in records for name in each.results if name != OURS)
            titles = ["Ours (error)", "First", "Compiling", "MiB", *peers, "Ratio"]
            titles = [title for title in titles if any(row.get(title, "–") != "–" for row in rows)]
            body = [[row["cell"], *(row.get(title, "–") for title in titles)] for row in rows]
            tables.append(table([self.marked(machine, records * all_older), *titles], body))
        return "\n\n".join(tables)

    def _row(self, record: Record, marked_by: list[Record]) -> dict[str, str]:
        cell, ours = record.cell, record.ours
        row = {NAMES.get(name, name): outcome(found, cell.on_model) for name, found in record.results.items()}
        row |= {"cell": self.marked(describe(cell), marked_by), "Ours (error)": outcome(record.results[OURS])}
        if "first_ms" in ours and (cell.work == "step" or cell.reuse):
            row["First"] = duration(ours["first_ms"])
        if "compile_ms" in ours:
            row["Compiling"] = f"{ours['compile_ms'] / 1e3:.1f} s"
        if "peak_mib" in ours:
            row["MiB"] = number(round(ours["peak_mib"], 1)) if ours["peak_mib"] >= 0.1 else "< 0.1"
        return row | {"Ratio": times(record.ratio)}

    def kernels(self) -> str:
        columns = {}
        for machine in self.records:
            for direction, backward in (("forward", "none"), ("backward", "parameters")):
                records = [r for r in self.measured(machine, "kernels") if r.cell.backward == backward and r.ours]
                if found := {record.cell.kernel: record.ours["ms"] for record in records}:
                    columns[self.marked(f"{machine} {direction}", records)] = {
                        name: f"{number(ms)} ({ms / found['Matern52']:.1f})" for name, ms in found.items()
                    }
        names = dict.fromkeys(name for column in columns.values() for name in column)
        rows = [[name, *(column.get(name, "–") for column in columns.values())] for name in names]
        return table(["Kernel", *columns], rows)

    def startup(self) -> str:
        rows = [
            [self.marked(machine, [record]), duration(record.ours["ms"]), duration(record.ours["later_ms"])]
            for machine in self.records
            for record in self.measured(machine, "startup")
            if record.ours
        ]
        return table(["Machine", "With an empty cache", "In a later process"], rows)

    def filled(self, page: str) -> str:
        def redrawn(match: re.Match) -> str:
            name, *arguments = match[1].split()
            return f"<!-- {match[1]} -->\n\n{getattr(self, name)(*arguments)}\n\n<!-- end -->"

        return re.sub(rf"<!-- ((?:{'|'.join(TABLES)})[\w ]*) -->\n.*?<!-- end -->", redrawn, page, flags=re.DOTALL)

    def picture(self) -> Figure:
        figure = Figure(figsize=(12, 6), layout="constrained")
        compared = {machine: [record for record in self.measured(machine) if record.ratio] for machine in self.records}
        groups = list(dict.fromkeys(record.cell.group for records in compared.values() for record in records))
        for axes, (machine, records) in zip(figure.subplots(1, 2, sharey=True), compared.items(), strict=True):
            axes.scatter(
                [record.ratio for record in records],
                [groups.index(record.cell.group) for record in records],
                edgecolors=(colours := ["C3" if is_slower(record.ratio) else "C0" for record in records]),
                facecolors=[
                    "white" if self.is_older(r) else colour for r, colour in zip(records, colours, strict=True)
                ],
                alpha=0.6,
            )
            axes.axvline(1, color="black", linewidth=0.8)
            axes.set(xscale="log", xlabel="the fastest peer's time over ours, for each cell; hollow if older")
            axes.set(yticks=range(len(groups)), yticklabels=groups, ylim=(len(groups) - 0.5, -0.5))
            axes.set_title(self.hardware[machine]["device"])
            axes.xaxis.set_major_formatter("{x:g}×")
            axes.xaxis.set_minor_formatter("")
        return figure


TABLES = ("jobs", "products", "shortfalls", "machines", "cells", "kernels", "startup")
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]


if __name__ == "__main__":
    report = Report()
    for path in PAGES:
        path.write_text(report.filled(path.read_text()))
    report.picture().savefig(ROOT / "docs/images/speed.png", dpi=90)
