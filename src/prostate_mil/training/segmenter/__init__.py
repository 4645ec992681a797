"""Training of the gland segmenter."""
