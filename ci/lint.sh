#!/usr/bin/env bash
# Sets up .venv, and runs ruff on all code and mypy on the source.
. "$(dirname "$0")/env.sh"
enter_environment lint
cd "$root"
ruff check .
ruff format --check .
mypy
