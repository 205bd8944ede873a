"""The training loop and its healing, for any `Task`, `TrainState` and `Collective`. Internal.

    trainer ▸ step ▸ oom ▸ the task's forward and backward pass

`trainer` is the loop, `step` makes each step a transaction, and `oom` retries a step that runs out of memory (levels 1
to 4). Beside them, `divergence` rolls back (level 5) when `checks` finds the weights damaged.
"""
