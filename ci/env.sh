# Sourced by the other scripts. Makes .venv with all packages and the given dependency groups,
# and enters it. The group `bitblas` is what generates operators.
# Each part is redone only when something that it is built from has changed.
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

enter_environment() {
  [ -x "$root/.venv/bin/python" ] || "${PYTHON:-python3}" -m venv "$root/.venv"
  export PATH="$root/.venv/bin:$PATH"
  local group wanted package
  for group in "$@" packages; do
    if [ "$group" = packages ]; then
      wanted=$(cd "$root" && find cmake packages/*/{pyproject.toml,native,CMakeLists.txt} -type f -exec cksum {} + | sort | cksum)
      wanted+=" ${QUANT_CUDA:-}"
      local arguments=()
      for package in "$root"/packages/*/; do arguments+=(-e "$package"); done
    elif [ "$group" = bitblas ]; then
      [ "$(uname -sm)" = "Linux x86_64" ] || continue
      wanted=$(cksum <"$root/packages/quant-bitblas-bridge/pyproject.toml")
      local arguments=(-e "$root/packages/quant-bitblas-bridge[generate]")
    else
      wanted=$(cksum <"$root/pyproject.toml")
      local arguments=(--group "$root/pyproject.toml:$group")
    fi
    if [ "$(cat "$root/.venv/$group.stamp" 2>/dev/null)" != "$wanted" ]; then
      echo "Installing $group into .venv" >&2
      python -m pip install --quiet "pip>=25.1"
      python -m pip install --quiet "${arguments[@]}"
      echo "$wanted" >"$root/.venv/$group.stamp"
    fi
  done
}
