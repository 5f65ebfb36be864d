"""Trains a model by `fit` or by Adam, with checkpoints from which the same command resumes."""

import hashlib
import time
from pathlib import Path
from typing import Any

import gpytorch
import torch
from tqdm import tqdm

from .config import Config
from .model import Model
from .ranks import from_leader, leads, report
from .storage import StorageError, load, store


class Checkpoints:
    def __init__(self, path: Path, model: Model, config: Config) -> None:
        self.path, self.model, self.saved_at = path, model, time.monotonic()
        self.seconds = config.training.checkpoint_seconds
        # Stored checkpoints hold this hash, so a new key of Config must be left out of it.
        settings = config.model_dump_json(
            exclude={"output": True, "device": True, "data": True, "training": {"steps", "checkpoint_seconds"}}
        )
        data = b"".join(part.cpu().numpy().tobytes() for part in (*model.train_inputs, model.train_targets))
        self.identity = hashlib.sha256(settings.encode() + data).hexdigest()

    def read(self) -> dict[str, Any] | None:
        if not self.path.exists():
            return None
        advice = "Delete it, or choose another folder with --output."
        try:
            state = load(self.path, "checkpoint", {"identity", "model"})
        except StorageError as failure:
            raise StorageError(f"{failure} It may be from a run with other data or settings. {advice}") from None
        if state["identity"] != self.identity:
            raise StorageError(f"{self.path} is from a run with other data or settings. {advice}")
        return state

    def write(self, **progress: Any) -> None:
        if leads():
            store(self.path, {"identity": self.identity, "model": self.model.state_dict(), **progress})
        self.saved_at = time.monotonic()

    def write_if_due(self, **progress: Any) -> None:
        if time.monotonic() - self.saved_at >= self.seconds:
            self.write(**progress)


def train(model: Model, config: Config, path: Path) -> None:
    checkpoints = Checkpoints(path, model, config)
    state = from_leader(checkpoints.read) or {}
    if state:
        model.load_state_dict(state["model"])
    _by_adam(model, config, checkpoints, state)


def _by_adam(model: Model, config: Config, checkpoints: Checkpoints, state: dict[str, Any]) -> None:
    (x,), y, plan = model.train_inputs, model.train_targets, config.training
    optimiser = torch.optim.Adam(model.parameters(), plan.learning_rate)
    first, total = state.get("step", 0), plan.subset_steps + plan.steps
    if "optimiser" in state:
        optimiser.load_state_dict(state["optimiser"])
    if state:
        report(f"Resuming from step {first}.")

    mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    for step in (bar := tqdm(range(first, total), "training", initial=first, total=total, disable=not leads())):
        torch.manual_seed(config.seed * 1_000_003 + step)  # So that a resumed run takes the same steps.
        part = slice(plan.subset_points if step < plan.subset_steps else None)
        model.set_train_data(x[part], y[part], strict=False)
        optimiser.zero_grad()
        loss = -mll(model(*model.train_inputs), model.train_targets)
        loss.backward()
        optimiser.step()
        bar.set_postfix(loss=f"{loss.item():.4f}", points=len(model.train_targets), refresh=False)
        checkpoints.write_if_due(step=step + 1, optimiser=optimiser.state_dict())
    model.set_train_data(x, y, strict=False)
