"""The connector's side in each of vLLM's workers: it carries out the scheduler's orders."""
