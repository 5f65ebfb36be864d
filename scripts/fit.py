"""Runs `torchkernels fit`, also under torchrun. Example: python scripts/fit.py configs/terrain.toml."""

import sys

from torchkernels.__main__ import main as command
from torchkernels.command.prediction import predict_saved

__all__ = ["main", "predict_saved"]


def main(arguments: list[str] | None = None) -> None:
    command(["fit", *(sys.argv[1:] if arguments is None else arguments)])


if __name__ == "__main__":
    main()
