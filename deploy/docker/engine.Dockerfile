# vLLM's official image with pdtransfer, for engines and the cache server. From the repository's root:
#   docker build -f deploy/docker/engine.Dockerfile --build-arg VLLM_VERSION=0.36.0 -t pdtransfer-engine .
ARG VLLM_VERSION=0.36.0
ARG VLLM_IMAGE=vllm/vllm-openai:v${VLLM_VERSION}
# The kernels carry their own CUDA runtime and fit any Python and torch, so this need not match
# vLLM's CUDA. 12.8 is the first that compiles for Blackwell.
ARG CUDA_IMAGE=nvidia/cuda:12.8.1-devel-ubuntu22.04

FROM ${CUDA_IMAGE} AS build
RUN apt-get update && apt-get install -y --no-install-recommends g++ python3-venv
WORKDIR /src
COPY MANIFEST.in README.md pyproject.toml setup.cfg setup.py ./
COPY csrc csrc
COPY pdtransfer pdtransfer
# Where it finds no nvcc, setup.py leaves the kernels out. Here that must fail the build.
RUN python3 -m venv /opt/build \
    && /opt/build/bin/pip wheel --no-deps --wheel-dir /wheels . \
    && python3 -m zipfile --list /wheels/*.whl | grep libpdt_cuda.so

FROM ${VLLM_IMAGE}
# Mooncake links libibverbs, even for TCP.
RUN apt-get update && apt-get install -y --no-install-recommends libibverbs1 && rm -rf /var/lib/apt/lists
# The constraint makes pip fail, where it would otherwise replace the torch that vLLM was built for.
RUN --mount=type=bind,from=build,source=/wheels,target=/wheels \
    python3 -c "from importlib.metadata import version; print('torch==' + version('torch'))" >/tmp/torch.txt \
    && python3 -m pip install --no-cache-dir --constraint /tmp/torch.txt /wheels/*.whl \
    && (python3 -c "import mooncake" || python3 -m pip install --no-cache-dir "$(echo /wheels/*.whl)[mooncake]") \
    && rm /tmp/torch.txt \
    && python3 -c "from pdtransfer.memory.native import host_library; host_library()"
# The Mooncake in vLLM's image links the GPU's driver, which a cache server's node may lack.
RUN python3 -m pip install --no-cache-dir --no-deps --target /opt/mooncake "mooncake-transfer-engine-non-cuda>=0.3.13" \
    && PYTHONPATH=/opt/mooncake python3 -c "import mooncake.store"
