"""The parts of vllm_load.py."""
