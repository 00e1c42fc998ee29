#!/usr/bin/env bash
# Builds every package's sdist, and from each sdist its wheel, into wheelhouse/ or the given folder.
# It needs nvcc but no GPU. PYTHON picks the interpreter: 3.12 gives the kernels' abi3 wheels for all later
# versions. QUANT_CUDA picks the GPUs and QUANT_OPERATORS BitBLAS's operators, as docs/install.md says.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
out=${1:-$root/wheelhouse}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export QUANT_CUDA=${QUANT_CUDA:-release}

"${PYTHON:-python3}" -m venv "$work/tools"
export PATH="$work/tools/bin:$PATH"
python -m pip install --quiet build auditwheel patchelf

mkdir -p "$out"
for package in "$root"/packages/*/; do
  python -m build --outdir "$work/dist" "$package"
done
for wheel in "$work"/dist/*-linux_*.whl; do
  auditwheel repair --wheel-dir "$work/repaired" "$wheel"
  rm "$wheel"
done
for wheel in "$work"/repaired/*.whl; do
  # auditwheel would bundle a library that the wheel should not have linked at all.
  if python -m zipfile --list "$wheel" | grep '\.libs/'; then
    echo "$wheel links a library that manylinux does not provide" >&2
    exit 1
  fi
done
mv "$work"/dist/* "$work"/repaired/* "$out"
ls -l "$out"
