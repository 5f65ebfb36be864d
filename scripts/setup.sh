#!/usr/bin/env bash
# Makes .venv with the package and the extra named in the first argument, and runs the other arguments in it.
set -euo pipefail
cd "$(dirname "$0")/.."
[ -x .venv/bin/pip ] || python3 -m venv .venv
. .venv/bin/activate
pip install --quiet --editable ".[$1]"
exec "${@:2}"
