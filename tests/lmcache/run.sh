#!/usr/bin/env bash
# Runs tests/lmcache against each supported LMCache, side by side. Arguments go to pytest.
# With ONLY_NEWEST=1 it leaves out the older ones.
set -euo pipefail
# This also goes to the checkout's root, and sets `versions`, `venv` and `python`.
source "$(dirname "$0")/install.sh"
if [ ! -e pdtransfer/memory/libpdt_host.so ]; then
  PDTRANSFER_SKIP_CUDA=1 "$python" setup.py --quiet build_ext --inplace
fi

# Nothing was compiled at the install, so let what is imported be compiled only once.
unset PYTHONDONTWRITEBYTECODE
if [ -n "${ONLY_NEWEST:-}" ]; then
  versions=("${versions[-1]}")
fi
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
