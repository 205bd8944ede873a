"""Loading a causal language model, its adapter, its loss and its export. Internal."""
