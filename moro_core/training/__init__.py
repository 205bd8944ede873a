"""The healed step, the loop around it, and a run from its start to its end. Internal."""
