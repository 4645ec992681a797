"""Gland and zone segmentation on T2."""
