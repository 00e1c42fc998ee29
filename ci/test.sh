#!/usr/bin/env bash
# Sets up .venv and runs the tests. Arguments go to pytest.
. "$(dirname "$0")/env.sh"
enter_environment test bitblas
cd "$root"
# Most tests are too small to gain from threads, so each core gets whole files instead.
OMP_NUM_THREADS=${OMP_NUM_THREADS:-1} pytest --numprocesses auto --maxprocesses 8 --dist loadfile "$@"
