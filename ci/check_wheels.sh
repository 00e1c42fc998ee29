#!/usr/bin/env bash
# Installs the wheels in a folder outside the checkout, and checks each package with and without the others.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
wheels=$(cd "${1:-$root/wheelhouse}" && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

"${PYTHON:-python3}" -m venv env
export PATH="$work/env/bin:$PATH"
python -m pip install --quiet "pip>=25.1"
python -m pip install --quiet --no-compile --group "$root/pyproject.toml:test"
add() { python -m pip install --quiet --no-compile "$wheels/$1"-*.whl; }

echo "== The kernels without the core"
add quant_exl3_kernels
cp -r "$root/packages/quant-exl3-kernels/tests" kernel_tests
pytest -q -p no:cacheprovider kernel_tests/test_decoding.py kernel_tests/test_matmul.py -k "decoding or every_rate and mul1"

add quant_machete
cp -r "$root/packages/quant-machete/tests" machete_tests
pytest -q -p no:cacheprovider machete_tests

add quant_bitblas_bridge
cp -r "$root/packages/quant-bitblas-bridge/tests" bridge_tests
pytest -q -p no:cacheprovider bridge_tests
if [ "${QUANT_CUDA:-release}" = release ] || [ -n "${QUANT_OPERATORS:-}" ]; then
  quant-bitblas list | grep -c ^wheel
fi

echo "== Resuming without the core: the README's example is killed and run again"
add quant_checkpoint
cp -r "$root/packages/quant-checkpoint" checkpoint
pytest -q -p no:cacheprovider checkpoint/tests/test_store.py -k readme

echo "== Together"
add quant_core
PYTHONPATH="$root/packages/quant-core/tests" python -c 'from tiny_models import *; save(build(), "model")'
quant quantize model out --bits 4 --rows 16 --seq-len 64
quant generate out "Why is the sky blue?" --max-new-tokens 8 --backend exl3

echo "== The core alone, with no compiler in reach"
python -m pip uninstall --quiet --yes quant-exl3-kernels quant-machete quant-bitblas-bridge quant-checkpoint
PATH="$work/env/bin" quant generate out "Why is the sky blue?" --max-new-tokens 8 2>notice
grep "quant-exl3-kernels is not installed" notice
