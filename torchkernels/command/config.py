"""The TOML files that describe a job."""

import difflib
import re
import tomllib
from pathlib import Path
from typing import Any, Literal

import pydantic
from pydantic import Field, PositiveFloat, PositiveInt

ADAM_KEYS = {"steps", "learning_rate", "subset_points", "subset_steps"}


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
    decimal: Literal[".", ","] | None = None
    """Needed only where the table does not show whether 1.250 is 1¼ or 1250."""
    train_points: int | None = Field(default=None, ge=2)
    """Defaults to all that are not held out."""
    test_points: PositiveInt | None = None
    """Defaults to a tenth of the rows, and at most 2,000."""


class Kernel(Section):
    name: str = "MaternKernel"
    ard: bool = True
    """Whether each input gets a lengthscale of its own."""
    options: dict[str, Any] = {}


class Training(Section):
    steps: int = Field(default=50, ge=0)
    learning_rate: PositiveFloat = 0.1
    initial_noise: float = Field(default=0.1, gt=1e-4)
    """The variance to start from, with the target scaled to variance 1."""
    subset_points: int | None = Field(default=None, ge=2)
    subset_steps: int = Field(default=0, ge=0)
    """Steps on `subset_points` of the training points, taken before `steps` on all of them."""
    checkpoint_seconds: float = Field(default=30, ge=0)

    @property
    def by_adam(self) -> bool:
        """A config that gives any of Adam's keys gets Adam, and any other gets `fit`."""
        return bool(self.model_fields_set & ADAM_KEYS)


class Config(Section):
    output: Path | None = None
    """Defaults to runs/NAME, for a config named NAME.toml."""
    seed: int = 0
    device: Literal["auto", "cpu", "cuda"] = "auto"
    dtype: Literal["float32", "float64"] = "float32"
    data: Data = Data()
    kernel: Kernel = Kernel()
    training: Training = Training()

    def as_stored(self) -> dict[str, Any]:
        stored = self.model_dump(mode="json", exclude=None if self.training.by_adam else {"training": ADAM_KEYS})
        return stored | {"kernel": self.kernel.model_dump()}  # JSON has no infinity, which `nu` and `norm` may be.


# The job that runs when none is named, as in configs/terrain.toml.
TERRAIN = Config(
    data=Data(train_points=14_000, test_points=2000),
    kernel=Kernel(options={"nu": 1.5, "lengthscale": 0.1}),
    training=Training(initial_noise=0.01),
)


def suggestion(word: str, known: list[str]) -> str:
    close = difflib.get_close_matches(word, known, 1)
    return f"Did you mean {close[0]}?" if close else f"Choose from: {', '.join(known)}."


def _explain(error: Any) -> str:
    key = ".".join(map(str, error["loc"]))
    if error["type"] != "extra_forbidden":
        return f"{key}: {error['msg']}, not {error['input']!r}."
    section: Any = Config if len(error["loc"]) == 1 else Config.model_fields[error["loc"][0]].annotation
    return f"unknown key {key}. {suggestion(error['loc'][-1], list(section.model_fields))}"


def read_config(path: Path) -> Config:
    try:
        text = path.read_text(encoding="utf-8-sig")
        return Config(**tomllib.loads(text))
    except OSError as failure:
        raise ConfigError(f"Cannot read {path}: {failure}") from None
    except UnicodeError as failure:
        raise ConfigError(f"Cannot read {path}: {failure}. Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as failure:
        place = re.search(r"line (\d+)", str(failure))
        line = f", in {text.split(chr(10))[int(place[1]) - 1]!r}" if place else ""
        raise ConfigError(f"Cannot read {path} as TOML: {failure}{line}") from None
    except pydantic.ValidationError as failure:
        raise ConfigError("\n".join(f"In {path}, {_explain(error)}" for error in failure.errors())) from None
