"""What a run will need, worked out before any weight is loaded. Internal."""
