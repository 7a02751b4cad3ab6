#!/usr/bin/env bash
# Runs the tests that need vLLM, in .venv-vllm, which is built on first use. Arguments go to pytest.
# With VLLM_VERSION=0.35.0, say, the tests that start no server run on that official wheel.
set -euo pipefail
cd "$(dirname "$0")/../.."
venv=.venv-vllm
python=$venv/bin/python

bash tests/vllm/install.sh ${VLLM_VERSION:-}
source tests/mooncake/setup.sh
sources=$(cat setup.cfg setup.py csrc/* | cksum)
stamp=$venv/pdtransfer.stamp
if [ "$(cat "$stamp" 2>/dev/null)" != "$sources" ] || [ ! -e pdtransfer/memory/libpdt_host.so ]; then
  PDTRANSFER_SKIP_CUDA=1 "$python" -m pip --disable-pip-version-check install -qq --no-deps -e .
  echo "$sources" >"$stamp"
fi

# Each server imports vLLM in three processes or more. Without bytecode that takes minutes.
unset PYTHONDONTWRITEBYTECODE

# A path among the arguments narrows the run; without one, this folder is run.
pytest=("$python" -m pytest -p no:cacheprovider -o testpaths=tests/vllm)
if [ -n "${VLLM_VERSION:-}" ]; then
  echo "== vLLM $VLLM_VERSION"
  PYTHONPATH=$PWD/$venv/official/$VLLM_VERSION exec "${pytest[@]}" -m 'not servers' "$@"
fi
exec "${pytest[@]}" "$@"
