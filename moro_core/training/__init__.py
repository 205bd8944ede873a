"""A run from its start to its end. Internal.

    session ▸ language_run ▸ loop ▸ step ▸ fitting

`session` checks and takes the run, and `language_run` loads it. `loop` takes one `step` after another, and `fitting`
runs a step's pieces (levels 1 to 4). Beside the loop, `recovery` is level 5, `steering` carries out commands, and
`timeline` moves the `learner` (weights and optimizer) into checkpoints and back.
"""
