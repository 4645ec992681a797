"""Patch placement and extraction."""
