"""Simulated studies (phantoms)."""
