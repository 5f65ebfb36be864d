"""Runs code in a fresh interpreter, for whatever depends on a process's state."""

import os
import subprocess
import sys
import textwrap
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
WARNINGS = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["pytest"]["ini_options"]["filterwarnings"]
# Python would spend most of a second collecting torch's objects as it exits.
QUICK_EXIT = "import atexit, gc; atexit.register(gc.freeze)\n"


def start(*arguments, cwd=None, **variables):
    paths = [str(ROOT), str(ROOT / "tests"), os.environ.get("PYTHONPATH", "")]
    threads = {"OMP_NUM_THREADS": "1"} if "PYTEST_XDIST_WORKER" in os.environ else {}
    fixed = {"PYTHONPATH": os.pathsep.join(paths), "PYTHONWARNINGS": ",".join(WARNINGS), "MPLBACKEND": "agg"}
    environment = os.environ | threads | fixed | variables
    command = [sys.executable, *map(str, arguments)]
    return subprocess.Popen(
        command, cwd=cwd, env=environment, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )


def finish(process):
    try:
        output = process.communicate(timeout=600)[0]
    finally:
        process.kill()
    assert process.returncode == 0, output
    return output


def run(code, **options):
    return finish(start("-c", QUICK_EXIT + textwrap.dedent(code), **options))
