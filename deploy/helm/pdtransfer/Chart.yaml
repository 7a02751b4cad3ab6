apiVersion: v2
name: pdtransfer
description: vLLM prefillers and decoders behind pdtransfer's proxy, with an optional cache server
type: application
version: 0.3.0
kubeVersion: ">=1.25.0-0"
