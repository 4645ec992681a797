"""Grids, volumes and masks, with resampling and image file I/O."""
