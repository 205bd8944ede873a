"""The healed step inside a user's own script. Internal, but for the names that `moro_core` exports.

    trainer ▸ trainer_run ┐
    plain ────────────────┴▸ run ▸ the loop's parts, with a `workload` and a `learner` made from the `script`

A set-up that cannot be healed gets a `watch` instead of a `run`.
"""
