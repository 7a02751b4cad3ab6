"""What any engine integration needs. Nothing here imports an engine.

An engine has one scheduler, and a worker for each rank. Once a step the scheduler sends `Orders`,
and each rank answers with a `WorkerReport` (orders.py).

- rank/ carries the orders out. An integration gives it the two interfaces in rank/base.py.
- scheduler/ has what a scheduler needs to name the weights, wait for peers and use the cache.
- identity/ finds out which weights and adapters a rank has.

The rest of the scheduler's side depends on how an engine keeps its blocks, so an integration
writes it. integrations/vllm/scheduler/planner.py is the model:

1. Put `Identifier.question` into each step's orders, and give the ranks' greetings to
   `Identifier.hear`. Order the `Naming` that it returns. Share nothing until it `is_sure`.
2. For a request that can load, make a claim with `Claims`. Once its prefill has begun, allocate its
   blocks and order a `LoadOrder`. Run the request once all ranks have ended the load. Compute it if
   any has failed. If its prefiller has preempted it, free its blocks and claim it again.
3. Promise a request that is to be sent while it waits, and begin it when `Shares` allows. For each
   of its steps, order a `SaveOrder`, and keep its blocks until all ranks have answered. End each
   save with a close or a cancel.
4. Put the engine's `Room` into each step's orders. `Demand` keeps its sums.
"""
