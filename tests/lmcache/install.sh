#!/usr/bin/env bash
# Builds .venv-lmcache with each supported LMCache, unless it is up to date.
set -euo pipefail
cd "$(dirname "$0")/../.."

versions=(0.4.5 0.5.7.post1)
venv=.venv-lmcache
python=$venv/bin/python
# LMCache's own requirements bring CUDA packages of several GB. These are what its imports need.
packages=(
  'numpy<=2.2.6' aiofile aiofiles aiohttp cachetools cryptography msgspec numba nvtx
  prometheus-client psutil py-cpuinfo pytest pytest-timeout pyyaml pyzmq requests
  'setuptools>=70.1' sortedcontainers transformers xxhash
)

install() { "$python" -m pip install --quiet --disable-pip-version-check --no-compile "$@"; }

# The stamp is written last, so an interrupted build starts again.
wanted="${versions[*]} ${packages[*]} $(cat constraints.txt)"
if [ "$(cat "$venv/stamp" 2>/dev/null)" != "$wanted" ]; then
  "${PYTHON:-python3}" -m venv --clear "$venv"
  install -c constraints.txt torch
  install -c constraints.txt "${packages[@]}"
  install --no-deps nixl==1.5.2 nixl-cu13==1.5.2
  for version in "${versions[@]}"; do
    install --no-deps --target "$venv/lmcache-$version" "lmcache==$version"
  done
  echo "$wanted" >"$venv/stamp"
fi
