"""What any engine integration needs. Nothing here imports an engine.

An engine has one scheduler, and a worker for each rank. Once a step the scheduler sends `Orders`,
and each rank answers with a `WorkerReport` (orders.py).

- rank/ carries the orders out. An integration gives it the two interfaces in rank/base.py.
- scheduler/ has what a scheduler needs to name the weights, and to use the cache.
- identity/ finds out which weights and adapters a rank has.

integrations/vllm is the example: it decides what to order, and maps vLLM's hooks to these calls.
"""
