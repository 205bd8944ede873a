"""From a job to a running trainer, and the supervisor that restarts it. Internal.

    supervisor ▸ process ▸ session ▸ startup ▸ the engine's trainer

`session` checks a job and takes its run, before torch is imported. `startup` builds the engine around a recipe. One of
several workers goes through `member` on the way.
"""
