"""Atomic writes, hashing, locking, the worker pool, progress and serialization."""
