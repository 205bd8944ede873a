"""The atomic store of checkpoints, their verification and their certification. Internal."""
