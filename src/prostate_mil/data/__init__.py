"""Immutable domain values, without I/O."""
