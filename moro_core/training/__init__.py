"""A run from its start to its end. Internal.

    session ▸ language_run ▸ leading ▸ loop ▸ step ▸ fitting

`session` checks and takes the run, `language_run` loads it as a `trainee`, and `leading` brings that to the run's
state. `loop` takes one `step` after another, and `fitting` runs a step's pieces (levels 1 to 4). Beside the loop,
`recovery` is level 5, `steering` carries out commands, and `timeline` moves the `learner` (weights and optimizer) into
checkpoints and back.
"""
