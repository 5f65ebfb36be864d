"""Trains an exact Gaussian process from a TOML config, scores it on held-out points, and saves it with a picture.

Example: python scripts/fit.py configs/terrain.toml. Under torchrun, the ranks share the work.
"""

import argparse
import hashlib
import math
import os
import pickle
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gpytorch
import torch
import torch.distributed as dist
from torch import Tensor
from tqdm import tqdm

import torchkernels
from torchkernels.command.config import Config, ConfigError, make_kernel, read_config
from torchkernels.command.datasets import DataError, Dataset, read_csv, synthetic, terrain
from torchkernels.command.drawing import draw

FORMAT_VERSION = 1


class Model(gpytorch.models.ExactGP):
    def __init__(self, x: Tensor, y: Tensor, kernel: gpytorch.kernels.Kernel) -> None:
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.mean_module, self.covar_module = gpytorch.means.ConstantMean(), kernel

    def forward(self, x: Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


def leads() -> bool:
    """Whether this process reports and saves."""
    return not dist.is_initialized() or dist.get_rank() == 0


def report(text: str) -> None:
    if leads():
        print(text, flush=True)


def save(path: Path, write: Callable[[Any], None]) -> None:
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


def load_data(config: Config, folder: Path) -> Dataset:
    data = config.data
    if data.source == "synthetic":
        return synthetic((data.train_points or 10_000) + (data.test_points or 1000), config.seed)
    return (
        terrain()
        if data.source == "terrain"
        else read_csv(folder / Path(data.source).expanduser(), data.target, data.inputs, data.encoding)
    )


def split(config: Config, rows: int) -> tuple[Tensor, Tensor]:
    test = config.data.test_points or max(1, min(2000, rows // 10))
    train = config.data.train_points or max(2, rows - test)
    if train + test > rows:
        raise DataError(
            f"The data has {rows:,} rows: too few for {train:,} data.train_points and {test:,} data.test_points."
        )
    order = torch.randperm(rows, generator=torch.Generator().manual_seed(config.seed))
    return order[test : test + train], order[:test]


def read_checkpoint(path: Path, identity: str, device: torch.device) -> dict[str, Any] | None:
    """The leader's checkpoint, on every rank."""
    found: list[Any] = [None]
    if leads() and path.exists():
        try:
            found[0] = torch.load(path, map_location="cpu")
        except (RuntimeError, EOFError, OSError, pickle.UnpicklingError):
            found[0] = {}
    if dist.is_initialized():
        dist.broadcast_object_list(found, device=device)
    if found[0] is not None and found[0].get("identity") != identity:
        raise ConfigError(
            f"{path} is damaged, or is from a run with other data or settings. Delete it, or choose another output."
        )
    return found[0]


def train(model: Model, config: Config, checkpoint: Path) -> None:
    (x,), y, plan = model.train_inputs, model.train_targets, config.training
    settings = config.model_dump_json(
        exclude={"output": True, "device": True, "data": True, "training": {"steps", "checkpoint_seconds"}}
    )
    identity = hashlib.sha256(settings.encode() + x.cpu().numpy().tobytes() + y.cpu().numpy().tobytes()).hexdigest()
    optimiser, first, total = (
        torch.optim.Adam(model.parameters(), plan.learning_rate),
        0,
        plan.subset_steps + plan.steps,
    )
    if state := read_checkpoint(checkpoint, identity, x.device):
        model.load_state_dict(state["model"])
        optimiser.load_state_dict(state["optimiser"])
        first = state["step"]
        report(f"Resuming from step {first}.")

    mll, saved_at = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model), time.monotonic()
    for step in (bar := tqdm(range(first, total), "training", initial=first, total=total, disable=not leads())):
        torch.manual_seed(config.seed * 1_000_003 + step)  # So that a resumed run takes the same steps.
        part = slice(plan.subset_points if step < plan.subset_steps else None)
        model.set_train_data(x[part], y[part], strict=False)
        optimiser.zero_grad()
        loss = -mll(model(*model.train_inputs), model.train_targets)
        loss.backward()
        optimiser.step()
        bar.set_postfix(loss=f"{loss.item():.4f}", points=len(model.train_targets))
        if leads() and time.monotonic() - saved_at >= plan.checkpoint_seconds:
            state = {
                "format": FORMAT_VERSION,
                "identity": identity,
                "step": step + 1,
                "model": model.state_dict(),
                "optimiser": optimiser.state_dict(),
            }
            save(checkpoint, lambda file, state=state: torch.save(state, file))
            saved_at = time.monotonic()
    model.set_train_data(x, y, strict=False)


def fit(config: Config, config_path: Path, device: torch.device) -> None:
    started, output = time.monotonic(), config.output or Path("runs", config_path.stem)
    data = load_data(config, config_path.parent)
    training, test = split(config, len(data.targets))
    kernel = make_kernel(config.kernel, len(data.input_names))
    output.mkdir(parents=True, exist_ok=True)

    table = torch.cat([data.inputs, data.targets[:, None]], 1)
    centre, spread = table[training].mean(0), table[training].std(0)
    spread = torch.where(spread > 0, spread, 1)
    table = ((table - centre) / spread).to(device, getattr(torch, config.dtype))
    x, y = table[:, :-1], table[:, -1]
    model = Model(x[training], y[training], kernel).to(table)
    model.likelihood.noise = config.training.initial_noise
    report(f"Fitting {len(training):,} points in {x.shape[1]} dimensions on {device}.")
    train(model, config, output / "checkpoint.pt")
    if leads():
        stored = {
            "format": FORMAT_VERSION,
            "config": config.model_dump(mode="json"),
            "columns": [*data.input_names, data.target_name],
        }
        stored |= {"centre": centre, "spread": spread, "x": x[training].cpu(), "y": y[training].cpu()}
        stored["state_dict"] = {name: value.cpu() for name, value in model.state_dict().items()}
        save(output / "model.pt", lambda file: torch.save(stored, file))
    report(f"{kernel}, noise {model.likelihood.noise.item():.3g}")

    def in_units(values: Tensor) -> Tensor:
        return values.cpu().double() * spread[-1] + centre[-1]

    torch.manual_seed(config.seed)
    with torch.no_grad():
        predicted = model.likelihood(model.eval()(x[test]))
        mean, deviation = in_units(predicted.mean), predicted.stddev.cpu().double() * spread[-1]
        surface = in_units(model(x).mean) if data.grid else None
    errors = data.targets[test] - mean
    rmse, scores = errors.square().mean().sqrt(), errors / deviation
    density = (scores.square() / 2 + deviation.log()).mean() + math.log(2 * math.pi) / 2
    report(f"Held-out RMSE: {rmse:.4g} ({rmse / spread[-1]:.4f} standard deviations), on {len(test):,} points")
    report(f"Negative log predictive density: {density:.4f}")
    report(f"95% coverage: {(scores.abs() <= 1.96).double().mean():.1%}")
    if leads():
        figure = draw(data, len(training), data.targets[test], mean, deviation, surface)
        save(output / "fit.png", lambda file: figure.savefig(file, format="png", dpi=110))
        (output / "checkpoint.pt").unlink(missing_ok=True)
    memory = f", {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB on the GPU" if device.type == "cuda" else ""
    report(f"Saved {output / 'model.pt'} and {output / 'fit.png'} after {time.monotonic() - started:.0f} s{memory}.")


def predict_saved(path: Path, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and standard deviation of a saved model's target, at `inputs` in the data's own units."""
    stored = torch.load(path)
    x, centre, spread = stored["x"], stored["centre"], stored["spread"]
    model = Model(x, stored["y"], make_kernel(Config(**stored["config"]).kernel, x.shape[1])).to(x.dtype)
    model.load_state_dict(stored["state_dict"])
    with torch.no_grad():
        predicted = model.likelihood(model.eval()(((inputs - centre[:-1]) / spread[:-1]).to(x)))
        return predicted.mean.double() * spread[-1] + centre[-1], predicted.stddev.double() * spread[-1]


def choose_device(config: Config) -> torch.device:
    if config.device == "cpu" or (config.device == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", 0))
    if index >= torch.cuda.device_count():
        raise ConfigError(
            f'GPU {index} is needed, and torch sees {torch.cuda.device_count()}. Use fewer ranks, or device = "cpu".'
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", type=Path, nargs="?", default=Path(__file__).parents[1] / "configs" / "terrain.toml")
    path = parser.parse_args(arguments).config
    try:
        config = read_config(path)
        device = choose_device(config)
        if dist.is_torchelastic_launched():
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        with torchkernels.settings.process_group(dist.group.WORLD):
            fit(config, path, device)
    except (ValueError, OSError, MemoryError, torchkernels.SolverError) as failure:
        sys.exit(f"error: {failure}")
    except KeyboardInterrupt:
        sys.exit("Interrupted. The same command resumes from the last checkpoint, if one was written.")
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


if __name__ == "__main__":
    main()
