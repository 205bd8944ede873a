"""Pure decisions, fault in, remedy out: the ladder, the divergence detector, health and workers. Internal."""
