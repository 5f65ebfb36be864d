"""The `torchkernels` command: its arguments, and how it ends."""

import argparse
import atexit
import gc
import importlib.util
import os
import sys
import warnings
from pathlib import Path

from .errors import SolverError

EXTRA_MODULES = ("filelock", "matplotlib", "pandas", "pydantic", "tqdm")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("torchkernels", description="Exact Gaussian process regression on tables.")
    commands = parser.add_subparsers(dest="command", required=True)

    about = "Fits a model, scores it on held-out points, and saves it with a picture."
    fit = commands.add_parser("fit", help=about, description=f"{about} Under torchrun, the ranks share the work.")
    fit.add_argument("path", type=Path, nargs="?", metavar="CONFIG.toml | TABLE.csv", help="default: real terrain")
    fit.add_argument("--output", type=Path, metavar="FOLDER", help="default: runs/NAME")
    fit.add_argument("--target", metavar="COLUMN", help="default: the last column")
    fit.add_argument("--inputs", metavar="COLUMN", nargs="+", help="default: all other columns but labels")

    about = "Writes a table again, with a predicted mean and standard deviation for each row."
    predict = commands.add_parser("predict", help=about, description=about)
    predict.add_argument("model", type=Path, metavar="MODEL", help="a model.pt, or its folder")
    predict.add_argument("table", type=Path, metavar="TABLE.csv", help="holds the model's inputs, by name")
    predict.add_argument("--output", type=Path, metavar="FILE", help="default: standard output")

    for command in (fit, predict):
        command.add_argument("--encoding", help="the table's; default: UTF-8")
        command.add_argument(
            "--decimal", choices=[".", ","], metavar="MARK", help="'.' or ',', if the table is unclear"
        )
    return parser


def main(arguments: list[str] | None = None) -> None:
    options = vars(make_parser().parse_args(arguments))
    fitting = options.pop("command") == "fit"
    if missing := [name for name in EXTRA_MODULES if importlib.util.find_spec(name) is None]:
        sys.exit(
            f"error: the command needs the `command` extra, of which {', '.join(missing)} cannot be found. "
            "In a clone of torchkernels, run: pip install '.[command]'"
        )
    run = importlib.import_module(".command.job" if fitting else ".command.prediction", __package__).run
    atexit.register(gc.freeze)  # Python would spend most of a second collecting torch's objects as it exits.
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print(f"warning: {message}", file=sys.stderr)
            run(**options)
    except BrokenPipeError:  # The reader, such as `head`, has seen enough. Python must not flush to it again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (ValueError, OSError, MemoryError, SolverError) as failure:
        sys.exit(f"error: {failure}")
    except KeyboardInterrupt:
        sys.exit("Interrupted." + fitting * " The same command resumes from the last checkpoint, if one was written.")


if __name__ == "__main__":
    main()
