"""Splits, the training loop, its stages and calibration."""
