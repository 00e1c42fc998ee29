#!/usr/bin/env bash
# Sets up .venv and runs the tests. Arguments go to pytest.
. "$(dirname "$0")/env.sh"
enter_environment test
cd "$root"
pytest "$@"
