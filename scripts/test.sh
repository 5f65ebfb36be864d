#!/usr/bin/env bash
# Lint, types and tests, in the environment that is active. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
python -m ruff check .
python -m ruff format --check .
python -m mypy
python -m pytest -q -n auto --maxprocesses 8 --dist worksteal "$@"
