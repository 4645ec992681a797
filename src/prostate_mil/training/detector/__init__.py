"""Training of the lesion detector, and of the model that is built on it."""
