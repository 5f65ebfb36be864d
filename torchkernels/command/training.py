"""Trains a model by `fit` or by Adam, with checkpoints from which the same command resumes."""

import hashlib
import time
from pathlib import Path
from typing import Any

import gpytorch
import torch
from tqdm import tqdm

from ..fitting import fit
from ..solvers.plan import forget
from .config import Config
from .model import Model
from .ranks import from_leader, leads, report
from .storage import StorageError, load, store

# A rough pace of Adam on two cores, from a step on elevators. It only spaces the checkpoints.
POINTS_PER_SECOND = 15_000
# By then nine steps in ten reuse the solver's plan, and a longer stretch gains little.
MOST_STEPS_BETWEEN_CHECKPOINTS = 10


class Checkpoints:
    def __init__(self, path: Path, model: Model, config: Config) -> None:
        self.path, self.model, self.saved_at = path, model, time.monotonic()
        self.seconds, self.by_adam = config.training.checkpoint_seconds, config.training.by_adam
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
        if state["identity"] != self.identity or (self.by_adam and "optimiser" not in state):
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
    # A run that Adam began is finished by Adam, also where the config gives none of its keys.
    if config.training.by_adam or "optimiser" in state:
        _by_adam(model, config, checkpoints, state)
    else:
        _by_fit(model, checkpoints, state)


def _by_fit(model: Model, checkpoints: Checkpoints, state: dict[str, Any]) -> None:
    if state:
        report("Resuming from the best parameters of an earlier run.")
    try:
        result = fit(model, callback=lambda loss: checkpoints.write_if_due())
    except KeyboardInterrupt:
        checkpoints.write()
        raise
    outcome = "Converged" if result.converged else "Did not converge"
    report(f"{outcome} in {result.evaluations} evaluations, at a loss of {float(result.loss):.4f} nats a point.")


def _by_adam(model: Model, config: Config, checkpoints: Checkpoints, state: dict[str, Any]) -> None:
    (x,), y, schedule = model.train_inputs, model.train_targets, config.training
    optimiser = torch.optim.Adam(model.parameters(), schedule.learning_rate)
    first, total = state.get("step", 0), schedule.subset_steps + schedule.steps
    if state:
        optimiser.load_state_dict(state["optimiser"])
        report(f"Resuming from step {first}.")

    # A checkpoint does not hold the solver's plan. So that a resumed run takes the same steps, every run drops the plan
    # at the same step numbers, and only there writes a checkpoint.
    stretch = max(1, min(int(checkpoints.seconds * POINTS_PER_SECOND / len(y)), MOST_STEPS_BETWEEN_CHECKPOINTS))
    mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    for step in (bar := tqdm(range(first, total), "training", initial=first, total=total, disable=not leads())):
        if step in (first, schedule.subset_steps):
            part = slice(schedule.subset_points if step < schedule.subset_steps else None)
            model.set_train_data(x[part], y[part], strict=False)
        optimiser.zero_grad()
        loss = -mll(model(*model.train_inputs), model.train_targets)
        loss.backward()
        optimiser.step()
        bar.set_postfix(loss=f"{loss.item():.4f}", points=len(model.train_targets), refresh=False)
        if (step + 1) % stretch == 0:
            forget(model)
            checkpoints.write_if_due(step=step + 1, optimiser=optimiser.state_dict())
    model.set_train_data(x, y, strict=False)
