#!/usr/bin/env bash
# Start a vLLM prefiller, a vLLM decoder and the proxy on this host. Ctrl-C ends all three.
#
#   examples/vllm_disagg.sh [MODEL [flags for both `vllm serve`...]]
#
# PREFILL_GPUS (0) and DECODE_GPUS (1) choose the devices, and PORT (8000), PREFILL_PORT (8100)
# and DECODE_PORT (8200) the ports.
set -euo pipefail
model=${1:-HuggingFaceTB/SmolLM2-135M-Instruct}
flags=("${@:2}")
port=${PORT:-8000} prefill_port=${PREFILL_PORT:-8100} decode_port=${DECODE_PORT:-8200}

trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT
trap 'exit 130' INT TERM

serve() { # GPUS PORT ROLE
  CUDA_VISIBLE_DEVICES=$1 vllm serve "$model" --host 127.0.0.1 --port "$2" "${flags[@]}" \
    --kv-transfer-config '{"kv_connector": "PDTransferConnector", "kv_role": "'"$3"'"}' &
}
serve "${PREFILL_GPUS:-0}" "$prefill_port" kv_producer
serve "${DECODE_GPUS:-1}" "$decode_port" kv_consumer
pdtransfer proxy --port "$port" \
  --prefiller "http://127.0.0.1:$prefill_port" --decoder "http://127.0.0.1:$decode_port" &

cat <<EOF
Once http://127.0.0.1:$port/health counts a prefiller and a decoder, try:
  curl http://127.0.0.1:$port/v1/completions -H 'Content-Type: application/json' \\
    -d '{"model": "$model", "prompt": "The capital of France is"}'
EOF
wait -n
