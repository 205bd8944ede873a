"""The memory budget, its enforcement on CUDA and in RAM, and what an error from a device means. Internal."""
