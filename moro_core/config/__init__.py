"""Typed settings: YAML and TOML in, TOML out. Internal."""
