# The proxy and `pdtransfer doctor`, without torch or NIXL. From the repository's root:
#   docker build -f deploy/docker/proxy.Dockerfile -t pdtransfer-proxy .
FROM python:3.12-slim

WORKDIR /src
COPY README.md pyproject.toml setup.cfg setup.py ./
COPY pdtransfer pdtransfer
RUN python -m venv /opt/pdtransfer \
    && PDTRANSFER_PROXY_ONLY=1 /opt/pdtransfer/bin/pip install --no-cache-dir '.[otel]'

ENV PATH=/opt/pdtransfer/bin:$PATH
WORKDIR /
USER 65532:65532
EXPOSE 8000
ENTRYPOINT ["pdtransfer"]
CMD ["--help"]
