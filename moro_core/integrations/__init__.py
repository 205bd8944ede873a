"""The engine inside a user's own script. Internal, but for the names that `moro_core` exports.

    trainer ▸ trainer_internals ┐
    plain ──────────────────────┴▸ run ▸ the engine's trainer, with a `task` and a `state` made from the `script`

A set-up that cannot be healed gets `monitoring` instead.
"""
