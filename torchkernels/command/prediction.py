"""`torchkernels predict`: adds a saved model's predictions to a table."""

import itertools
import sys
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from .columns import NUMBERS, read_columns
from .ranks import choose_device
from .storage import StorageError, load_model, rebuild, replace
from .tables import DataError, Row, read_table


def predict_saved(path: Path | str, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and standard deviation of a saved model's target, at `inputs` in the data's own units."""
    stored = load_model(Path(path))
    names, inputs = stored["columns"][:-1], torch.as_tensor(inputs, dtype=torch.float64)
    if inputs.ndim < 2:
        inputs = inputs.reshape(-1, 1)
    if inputs.shape[-1] != len(names):
        raise DataError(f"{path} takes {len(names)} input columns ({', '.join(names)}), and got {inputs.shape[-1]}.")
    return rebuild(stored, torch.device("cpu")).predict(inputs)


def run(model: Path, table: Path, output: Path | None, encoding: str | None, decimal: str | None) -> None:
    model, encoding = model / "model.pt" if model.is_dir() else model, encoding or "utf-8"
    if output and (
        output.suffix == ".pt"
        or (output.exists() and (not output.is_file() or output.samefile(model) or output.samefile(table)))
    ):
        raise StorageError(f"--output must name a file other than a model and the table, not {output}.")
    content = _with_predictions(model, table, encoding, decimal).encode(encoding)
    if output:
        output.parent.mkdir(parents=True, exist_ok=True)
        replace(output.resolve(), lambda file: _write_packed(file, output, content))
    else:
        sys.stdout.buffer.write(content)
        sys.stdout.buffer.flush()


def _with_predictions(model: Path, path: Path, encoding: str, decimal: str | None) -> str:
    stored, table = load_model(model), read_table(path, encoding)
    *inputs, target = stored["columns"]
    columns = read_columns(table, [table.find(name) for name in inputs], decimal)
    totals = set(columns.total_lines)
    added: list[list[str]] = []
    if len(columns.values):
        for name, kind in zip(inputs, columns.kinds, strict=True):
            if kind != (fitted := stored.get("dates", {}).get(name, NUMBERS)):
                raise DataError(f"In {path}, column {name!r} holds {kind}, but the model was fitted to {fitted}.")
        device = choose_device("cpu" if stored["config"]["device"] == "cpu" else "auto")
        predictions = torch.stack(rebuild(stored, device).predict(torch.tensor(columns.values)), 1)
        if len(failed := (~predictions.isfinite()).nonzero()):
            line = [row.line for row in table.rows if row.line not in totals][failed[0, 0]]
            raise DataError(f"Line {line} of {path} is so far from the fitted data that its prediction overflows.")
        added = [[repr(value).replace(".", columns.mark) for value in pair] for pair in predictions.tolist()]

    suffixes = itertools.chain([""], (f"_{count}" for count in itertools.count(2)))
    choices = ([f"{target}_mean{suffix}", f"{target}_std{suffix}"] for suffix in suffixes)
    names = next(pair for pair in choices if not set(pair) & set(table.names))
    pairs = iter(added)
    rows = [Row(line, cells + (["", ""] if line in totals else next(pairs))) for line, cells in table.rows]
    return table._replace(names=table.names + names, rows=rows).as_text()


def _write_packed(file: IO[bytes], output: Path, content: bytes) -> None:
    """Compresses as the name of `output` asks."""
    from pandas.io.common import get_handle, infer_compression

    method = infer_compression(output, "infer")
    options = {"archive_name": output.stem} if method in ("zip", "tar") else {}
    with get_handle(file, "wb", compression={"method": method, **options}, is_text=False) as handles:
        handles.handle.write(content)
