"""Loading a causal language model, its adapter, its loss, and saving it. Internal."""
