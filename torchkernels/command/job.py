"""`torchkernels fit`: reads the data, trains, scores, draws and saves."""

import os
import time
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .config import TERRAIN, Config, Data, read_config
from .datasets import Dataset, read_csv, synthetic, terrain
from .drawing import draw
from .model import make_model
from .ranks import choose_device, from_leader, joined, leads, report
from .scoring import summary
from .storage import claimed, describe, replace, store
from .tables import DataError
from .training import train

BUILT_IN = ("terrain", "synthetic")
SYNTHETIC_TRAIN_POINTS, SYNTHETIC_TEST_POINTS = 10_000, 1000
# By default one row in ten is held out. So many of them give an RMSE within about 2%.
ROWS_PER_TEST_POINT, MAX_TEST_POINTS = 10, 2000
TABLE_SUFFIXES = {".csv", ".tsv", ".tab", ".txt", ".dat", ".xls", ".xlsx", ".gz", ".bz2", ".xz", ".zip", ".zst", ".tar"}


def run(path: Path | None, output: Path | None, **data_keys: Any) -> None:
    """`path` is a config or a table. `data_keys` that are not None replace those of the config."""
    config, name = _read_job(path)
    given = {key: value for key, value in data_keys.items() if value}
    if given and config.data.source in BUILT_IN:
        raise DataError(f"--{min(given)} applies to a table, and this job fits the {config.data.source} data.")
    config = config.model_copy(update={"data": config.data.model_copy(update=given)})
    device = choose_device(config.device)
    with joined(device):
        _fit(config, path, output or config.output or Path("runs", name), device)


def _read_job(path: Path | None) -> tuple[Config, str]:
    if path is None:
        return TERRAIN, "terrain"
    if path.suffix.lower() not in TABLE_SUFFIXES or ".toml" in path.name.lower():
        return read_config(path), path.stem
    name = Path(path.name)
    while name.suffix.lower() in TABLE_SUFFIXES:
        name = Path(name.stem)
    return Config(data=Data(source=os.path.join(".", path.name))), name.name


def _fit(config: Config, path: Path | None, output: Path, device: torch.device) -> None:
    started, source = time.monotonic(), config.data.source
    table = None if source in BUILT_IN or path is None else path.parent / Path(source).expanduser()
    data = _load_data(config, table)
    training, test = _split(config, len(data.targets))
    torch.manual_seed(config.seed)
    model = make_model(config, data, training, device)
    job = {
        "file": _seen_from(output, path) if path else "",
        "source": _seen_from(output, table) if table else source,
        "target": data.target_name,
    }

    with ExitStack() as stack:
        from_leader(lambda: stack.enter_context(claimed(output, describe(model, config, data, job))))
        if data.left_out:
            report(f"Left out: {', '.join(data.left_out)}.")
        report(f"Fitting {len(training):,} points in {len(data.input_names)} dimensions on {device}.")
        report(f"Target: {data.target_name}. Inputs: {', '.join(data.input_names)}.")
        train(model, config, output / "checkpoint.pt")
        if leads():
            store(output / "model.pt", describe(model, config, data, job))
        report(f"{model.covar_module}, noise {model.likelihood.noise.item():.3g}")

        torch.manual_seed(config.seed)
        mean, deviation = model.predict(data.inputs[test])
        report(summary(data.targets[test], mean, deviation, model.spread[-1]))
        surface = model.predict_mean(data.inputs) if data.grid else None
        if leads():
            figure = draw(data, len(training), data.targets[test], mean, deviation, surface)
            replace(output / "fit.png", lambda file: figure.savefig(file, format="png", dpi=110))
            (output / "checkpoint.pt").unlink(missing_ok=True)
    memory = f", {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB on the GPU" if device.type == "cuda" else ""
    report(f"Saved {output / 'model.pt'} and {output / 'fit.png'} after {time.monotonic() - started:.0f} s{memory}.")


def _load_data(config: Config, table: Path | None) -> Dataset:
    data = config.data
    if table and not table.suffix[1:] and not table.exists():
        raise DataError(f'data.source must be "terrain", "synthetic" or a file, and there is no file {table}.')
    if table:
        return read_csv(table, data.target, data.inputs, data.encoding, data.decimal)
    if data.source == "synthetic":
        count = (data.train_points or SYNTHETIC_TRAIN_POINTS) + (data.test_points or SYNTHETIC_TEST_POINTS)
        return synthetic(count, config.seed)
    return terrain()


def _split(config: Config, rows: int) -> tuple[Tensor, Tensor]:
    test = config.data.test_points or max(1, min(MAX_TEST_POINTS, rows // ROWS_PER_TEST_POINT))
    train = config.data.train_points or max(2, rows - test)
    if train + test > rows:
        raise DataError(
            f"The data has {rows:,} rows: too few for {train:,} data.train_points and {test:,} data.test_points."
        )
    order = torch.randperm(rows, generator=torch.Generator().manual_seed(config.seed))
    return order[test : test + train], order[:test]


def _seen_from(folder: Path, path: Path) -> str:
    """A relative path, so that a project which is moved whole keeps its jobs."""
    path, folder = path.resolve(), folder.resolve()
    return os.path.relpath(path, folder) if path.anchor == folder.anchor else str(path)
