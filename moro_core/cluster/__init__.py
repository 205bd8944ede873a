"""Training under a supervisor, on one worker or several. Internal.

    supervisor ▸ worker                                            one worker
    node ▸ slot ▸ worker ▸ member ▸ roles ▸ leader or follower     several

The `leader` runs the ordinary loop and writes the run. A `follower` only computes its share, and does as it is told.
They become a `team` at the `meeting`, and talk through a `group`.
"""
