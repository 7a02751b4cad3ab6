#!/usr/bin/env bash
# Runs tests/lmcache against each supported LMCache, side by side. Arguments go to pytest.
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
if [ ! -e pdtransfer/memory/libpdt_host.so ]; then
  PDTRANSFER_SKIP_CUDA=1 "$python" setup.py --quiet build_ext --inplace
fi

# Nothing was compiled at the install, so let what is imported be compiled only once.
unset PYTHONDONTWRITEBYTECODE
runs=()
for version in "${versions[@]}"; do
  PYTHONPATH="$PWD:$PWD/$venv/lmcache-$version" "$python" -m pytest -q -p no:cacheprovider \
    --basetemp "$venv/tmp-$version" tests/lmcache "$@" >"$venv/$version.log" 2>&1 &
  runs+=($!)
done
status=0
for i in "${!versions[@]}"; do
  wait "${runs[i]}" || status=1
  echo "LMCache ${versions[i]}"
  cat "$venv/${versions[i]}.log"
done
exit "$status"
