"""The files of an output folder: model.pt and checkpoint.pt, and which job they belong to."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import filelock
import torch

from .config import ADAM_KEYS, Config
from .datasets import Dataset
from .model import Model, make_kernel

FORMAT = 1
MODEL_KEYS = {"config", "columns", "centre", "spread", "x", "y", "state_dict"}


class StorageError(ValueError):
    """A stored file cannot be used or replaced, for the reason given."""


def replace(path: Path, write: Callable[[IO[bytes]], Any]) -> None:
    """Replaces `path` only once the new file is whole and on disk."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with draft.open("wb") as file:
            write(file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def store(path: Path, content: dict[str, Any]) -> None:
    replace(path, lambda file: torch.save({"format": FORMAT, **content}, file))


def load(path: Path, kind: str, keys: set[str]) -> dict[str, Any]:
    with path.open("rb") as file:
        try:
            content = torch.load(file, map_location="cpu", weights_only=True)
        except Exception:  # Damaged bytes can raise nearly anything.
            content = None
    if isinstance(content, dict) and content.get("format", FORMAT) != FORMAT:
        raise StorageError(
            f"{path} is in format {content['format']!r}, and this release reads format {FORMAT}. Upgrade torchkernels."
        )
    if not isinstance(content, dict) or not keys | {"format"} <= content.keys():
        raise StorageError(f"{path} is damaged, or is not a {kind} that `torchkernels fit` saved.")
    return content


def load_model(path: Path) -> dict[str, Any]:
    stored = load(path, "model", MODEL_KEYS)
    # Release 0.1.0 stored an infinite option as None. TOML can give None in no other way.
    options = stored["config"]["kernel"]["options"]
    options.update({name: math.inf for name, value in options.items() if value is None})
    return stored


def describe(model: Model, config: Config, data: Dataset, job: dict[str, str]) -> dict[str, Any]:
    """What model.pt holds."""
    return {
        "config": config.as_stored(),
        "job": job,
        "columns": [*data.input_names, data.target_name],
        "dates": dict(data.dates),
        "centre": model.centre,
        "spread": model.spread,
        "x": model.train_inputs[0].cpu(),
        "y": model.train_targets.cpu(),
        "state_dict": {name: value.cpu() for name, value in model.state_dict().items()},
    }


def rebuild(stored: dict[str, Any], device: torch.device) -> Model:
    x, y = stored["x"].to(device), stored["y"].to(device)
    model = Model(x, y, make_kernel(Config(**stored["config"]).kernel, x.shape[1]), stored["centre"], stored["spread"])
    model.load_state_dict(stored["state_dict"])
    return model


@contextmanager
def claimed(folder: Path, planned: dict[str, Any]) -> Iterator[None]:
    """Keeps other runs out of `folder`, and refuses it if it holds the model of a job other than `planned`."""
    folder.mkdir(parents=True, exist_ok=True)
    path, lock = folder / "model.pt", filelock.FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise StorageError(f"Another run is writing to {folder}. Choose another folder with --output.") from None
    try:
        if path.exists():
            _refuse_other_job(path, planned)
        yield
    finally:
        with suppress(OSError):
            (folder / ".lock").unlink()
        lock.release()


def _refuse_other_job(path: Path, planned: dict[str, Any]) -> None:
    advice = "Choose another folder with --output, or delete that model."
    try:
        stored = load_model(path)
    except StorageError as failure:
        raise StorageError(f"{failure} {advice}") from None
    if stored.get("job") != planned["job"] and not _same_work(stored, planned):
        source = stored["job"]["file"] if "job" in stored else ""
        origin = os.path.relpath(path.parent.resolve() / source) if source else stored["config"]["data"]["source"]
        raise StorageError(f"{path} is the model of another job: {stored['columns'][-1]!r}, from {origin}. {advice}")


def _same_work(stored: dict[str, Any], planned: dict[str, Any]) -> bool:
    """Whether data and settings agree, as for a job that was moved, or whose model does not say where it came from."""
    # Such a model also lists Adam's keys whether or not its config gave them.
    ignored = {"checkpoint_seconds"} | (set() if "job" in stored else ADAM_KEYS)

    def settings(config: dict[str, Any]) -> list[Any]:
        return [config["kernel"], {key: value for key, value in config["training"].items() if key not in ignored}]

    return (
        settings(stored["config"]) == settings(planned["config"])
        and stored["columns"] == planned["columns"]
        and (stored["x"].shape, stored["x"].dtype) == (planned["x"].shape, planned["x"].dtype)
        and all(torch.allclose(stored[key], planned[key]) for key in ("x", "y", "centre", "spread"))
    )
