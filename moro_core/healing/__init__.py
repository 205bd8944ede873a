"""The ladder and the divergence detector: pure decisions, fault in, remedy out. Internal."""
