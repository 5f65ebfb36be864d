"""The TOML files that scripts/fit.py reads."""

import difflib
import operator
import tomllib
from pathlib import Path
from typing import Any, Literal

import pydantic
from pydantic import Field, PositiveFloat, PositiveInt

import torchkernels


class ConfigError(ValueError):
    """The config cannot be used, for the reason given."""


class Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(extra="forbid", allow_inf_nan=False)


class Data(Section):
    source: str = "terrain"
    """terrain, synthetic, or the path of a CSV file, relative to the config."""
    target: str | None = None
    inputs: list[str] | None = None
    encoding: str = "utf-8-sig"
    train_points: int | None = Field(None, ge=2)
    """Defaults to all that are not held out."""
    test_points: PositiveInt | None = None
    """Defaults to a tenth of the rows, and at most 2,000."""


class Kernel(Section):
    name: str = "MaternKernel"
    ard: bool = True
    """Whether each input gets a lengthscale of its own."""
    options: dict[str, Any] = {}


class Training(Section):
    steps: int = Field(50, ge=0)
    learning_rate: PositiveFloat = 0.1
    initial_noise: float = Field(0.1, gt=1e-4)
    """The variance to start from, with the target scaled to variance 1."""
    subset_points: int | None = Field(None, ge=2)
    subset_steps: int = Field(0, ge=0)
    """Steps on `subset_points` of the training points, taken before `steps` on all of them."""
    checkpoint_seconds: float = Field(30, ge=0)


class Config(Section):
    output: Path | None = None
    """Defaults to runs/NAME, for a config named NAME.toml."""
    seed: int = 0
    device: Literal["auto", "cpu", "cuda"] = "auto"
    dtype: Literal["float32", "float64"] = "float32"
    data: Data = Data()
    kernel: Kernel = Kernel()
    training: Training = Training()


def _suggestion(word: str, known: list[str]) -> str:
    close = difflib.get_close_matches(word, known, 1)
    return f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(known)}."


def _explain(error: Any) -> str:
    key = ".".join(map(str, error["loc"]))
    if error["type"] != "extra_forbidden":
        return f"{key}: {error['msg']}, not {error['input']!r}."
    section = Config if len(error["loc"]) == 1 else Config.model_fields[error["loc"][0]].annotation
    return f"unknown key {key}. {_suggestion(error['loc'][-1], list(section.model_fields))}"


def read_config(path: Path) -> Config:
    try:
        return Config(**tomllib.loads(path.read_text(encoding="utf-8-sig")))
    except (OSError, UnicodeError, tomllib.TOMLDecodeError) as failure:
        raise ConfigError(f"Cannot read {path}: {failure}") from None
    except pydantic.ValidationError as failure:
        raise ConfigError("\n".join(f"In {path}, {_explain(error)}" for error in failure.errors())) from None


def make_kernel(config: Kernel, num_dims: int) -> Any:
    needs_code = ("Additive", "Anchored", "AxisProduct", "Distance", "DotProduct", "Multitask", "Product", "Scale")
    known = [
        name
        for name in torchkernels.__all__
        if name.endswith("Kernel") and name.removesuffix("Kernel") not in needs_code
    ]
    known += [
        f"{module}.{name}" for module in ("dynaml", "mlkernels") for name in getattr(torchkernels, module).__all__
    ]
    if config.name not in known:
        raise ConfigError(f"Unknown kernel {config.name!r}. {_suggestion(config.name, known)}")
    num_active = len(config.options.get("active_dims", range(num_dims)))
    try:
        base = operator.attrgetter(config.name)(torchkernels)(
            **{"ard_num_dims": num_active} if config.ard else {}, **config.options
        )
        base.refuse_if_indefinite(num_dims)
    except (TypeError, ValueError) as failure:
        raise ConfigError(f"Cannot use kernel {config.name}: {failure}") from None
    return torchkernels.ScaleKernel(base, outputscale=1.0)
