"""Redraws the tables in docs/, and docs/images/speed.png, from the benchmark's records in docs/records/.

A table stands between `<!-- name argument -->` and `<!-- end -->`, where `name` is one of TABLES.
"""

import json
import re
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import Any

from benchmarking.cells import OURS, Cell
from matplotlib.figure import Figure

DOCS = Path(__file__).parents[1] / "docs"
MACHINES = {
    name: json.loads(path.read_text())
    for name in ("GPU", "CPU")
    if (path := DOCS / f"records/{name.lower()}.json").exists()
}
Record = dict[str, Any]
ORDINARY = ("sizes", "shapes", "models", "acquisition")

# Label, which cells, how their ratios are summarised, and the target on the GPU and on the CPU.
TARGETS: list[tuple[str, Callable[[Cell], bool], Callable[..., float], float, float]] = [
    ("Large products, geometric mean", lambda c: c.group == "product", statistics.geometric_mean, 5, 10),
    ("Large products, worst cell", lambda c: c.group == "product", min, 2, 2),
    ("Their backward pass, geometric mean", lambda c: c.group == "backward", statistics.geometric_mean, 4, 10),
    ("Spatial data, first product", lambda c: c.group == "spatial" and not c.reuse, min, 20, 50),
    ("Spatial data, later products", lambda c: c.group == "spatial" and c.reuse, min, 20, 50),
    ("Dense batch, RBF, worst", lambda c: c.group == "dense" and c.kernel == "RBF", min, 4, 4),
    ("Dense batch, Matérn and periodic, worst", lambda c: c.group == "dense" and c.kernel != "RBF", min, 10, 4),
    ("Periodic products, worst", lambda c: c.group == "periodic", min, 3, 8),
    ("float64 products, d ≤ 8, worst", lambda c: c.group == "float64" and c.d <= 8, min, 2, 5),
    ("float64 products, d > 8, worst", lambda c: c.group == "float64" and c.d > 8, min, 2, 2),
    ("Against torch.compile, worst", lambda c: c.group == "compile", min, 1, 1),
    ("Other sizes, shapes and models, worst", lambda c: c.group in ORDINARY, min, 1, 1),
]


def select(machine: str, wanted: Callable[[Cell], bool]) -> list[Record]:
    return [record for record in MACHINES[machine]["records"] if wanted(Cell(**record["cell"]))]


def ratio(record: Record) -> float | None:
    """The fastest peer's time over ours."""
    peers = [result["ms"] for name, result in record["results"].items() if name != OURS and isinstance(result, dict)]
    return min(peers) / record["results"][OURS]["ms"] if peers else None


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}" if value >= 10 else f"{value:.2g}"


def describe(record: Record) -> str:
    cell = Cell(**record["cell"])
    on_model = cell.work in ("step", "predict", "acquisition")
    words = [
        cell.work if cell.work != "product" else "",
        cell.model if cell.model != "exact" else "",
        cell.kernel if cell.kernel != "Matern52" else "",
    ]
    words += [
        cell.data if cell.data not in ("normal", "uniform") else "",
        "fitted" * cell.fitted,
        "reused" * cell.reuse,
    ]
    words += [
        {"none": "", "parameters": "backward", "all": "backward in all"}[cell.backward],
        cell.dtype * (cell.dtype != "float32"),
    ]
    words += [
        f"{label}={record['cell'][name]:,g}".replace("1e+06", "1,000,000")
        for name, label in (("n", "N"), ("m", "M"), ("batch", "batch"), ("lengthscale", "ℓ"))
        if name in record["cell"]
    ]
    words += [f"d={cell.d}"] * ("d" in record["cell"]) + [f"{cell.columns} col."] * (
        "columns" in record["cell"] and not on_model
    )
    return ", ".join(filter(None, words))


def table(header: list[str], rows: list[list[str]]) -> str:
    return "\n".join("| " + " | ".join(row) + " |" for row in [header, ["---"] * len(header), *rows])


def machines(_: str) -> str:
    rows = [
        [name, ", ".join(f"{key} {value}".removeprefix("device ") for key, value in data["machine"].items())]
        for name, data in MACHINES.items()
    ]
    return table(["Machine", "Hardware and versions"], rows)


def targets(_: str) -> str:
    rows = []
    for label, wanted, summarise, *goals in TARGETS:
        rows.append([label])
        for machine, goal in zip(("GPU", "CPU"), goals, strict=True):
            ratios = (
                [value for record in select(machine, wanted) if (value := ratio(record))] if machine in MACHINES else []
            )
            value = summarise(ratios) if ratios else None
            rows[-1] += [
                f"{goal}×",
                "not measured" if value is None else f"{number(value)}×" + ("" if value >= goal else " **short**"),
            ]
    return table(["Work", "GPU target", "GPU", "CPU target", "CPU"], rows)


def outcome(result: Record | str | None, detailed: bool) -> str:
    if not isinstance(result, dict):
        return "–" if result is None else result.partition(":")[0]
    errors = " / ".join(
        f"{value:.0e}".replace("e-0", "e-") if value else "0"
        for name, value in result.items()
        if name.endswith("error")
    )
    return number(result["ms"]) + (f" ({errors})" if detailed and errors else "")


def cells(groups: str) -> str:
    """A table for each machine. The solver's also show the peers' errors."""
    tables = []
    for machine in MACHINES:
        records = select(machine, lambda cell: cell.group in groups.split())
        peers = list(dict.fromkeys(name for record in records for name in record["results"] if name != OURS))
        rows, compiles = [], any("compile_ms" in record["results"][OURS] for record in records)
        for record in records:
            results, gain = record["results"], ratio(record)
            rows.append(
                [
                    describe(record),
                    outcome(results[OURS], True),
                    f"{results[OURS]['peak_mib']:,.0f}" if "peak_mib" in results[OURS] else "–",
                ]
            )
            compiling = results[OURS].get("compile_ms")
            rows[-1] += ["–" if compiling is None else f"{compiling / 1e3:.1f}"] * compiles
            rows[-1] += [outcome(results.get(peer), groups == "solver") for peer in peers]
            rows[-1] += ["–" if gain is None else f"{number(gain)}×" if gain >= 1 else f"**{gain:.2f}×**"] * bool(peers)
        if rows:
            ours = [machine, "ms (error)", "MiB", *["Compiling, s"] * compiles]
            tables.append(table([*ours, *(f"{peer}, ms" for peer in peers), *["Ratio"] * bool(peers)], rows))
    return "\n\n".join(tables)


def kernels(_: str) -> str:
    columns = {
        f"{machine} {direction}": {
            Cell(**record["cell"]).kernel: record["results"][OURS]["ms"]
            for record in select(
                machine, lambda cell, backward=backward: (cell.group, cell.backward) == ("kernels", backward)
            )
        }
        for machine in MACHINES
        for direction, backward in (("forward", "none"), ("backward", "parameters"))
    }
    columns = {title: times for title, times in columns.items() if times}
    names = dict.fromkeys(name for times in columns.values() for name in times)
    rows = [
        [name, *(f"{number(times[name])} ({times[name] / times['Matern52']:.1f})" for times in columns.values())]
        for name in names
    ]
    return table(["Kernel", *columns], rows)


def startup(_: str) -> str:
    results = [
        (machine, record["results"][OURS])
        for machine in MACHINES
        for record in select(machine, lambda cell: cell.work == "startup")
    ]
    rows = [[machine, f"{result['ms'] / 1e3:.2f}", f"{result['later_ms'] / 1e3:.2f}"] for machine, result in results]
    return table(["Machine", "First fused call, s (target 8)", "In a later process, s (target 1)"], rows)


TABLES = {function.__name__: function for function in (machines, targets, cells, kernels, startup)}


def filled(page: str) -> str:
    pattern = r"<!-- (\w+) ?([\w ]*?) -->\n.*?<!-- end -->"
    return re.sub(
        pattern,
        lambda match: f"{match[0].splitlines()[0]}\n\n{TABLES[match[1]](match[2])}\n\n<!-- end -->",
        page,
        flags=re.DOTALL,
    )


def draw() -> Figure:
    figure = Figure(figsize=(5.5 * len(MACHINES) + 1, 4.6), layout="constrained")
    groups = ("product", "backward", "spatial", "dense", "periodic", "float64", "composite", "solver", *ORDINARY)
    for axes, machine in zip(figure.subplots(1, len(MACHINES), sharey=True, squeeze=False)[0], MACHINES, strict=True):
        for place, group in enumerate(groups):
            ratios = [
                value
                for record in select(machine, lambda cell, group=group: cell.group == group)
                if (value := ratio(record))
            ]
            axes.scatter(ratios, [place] * len(ratios), c=["C0" if value >= 1 else "C3" for value in ratios], alpha=0.6)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(
            xscale="log",
            title=MACHINES[machine]["machine"]["device"],
            xlabel="the faster peer's time over ours, for each cell",
        )
        axes.set(yticks=range(len(groups)), yticklabels=groups, ylim=(len(groups) - 0.5, -0.5))
        axes.xaxis.set_major_formatter("{x:g}×")
    return figure


if __name__ == "__main__":
    for path in DOCS.glob("*.md"):
        path.write_text(filled(path.read_text()))
    draw().savefig(DOCS / "images/speed.png", dpi=90)
