"""Metrics, confidence intervals and comparisons."""
