"""Lesion-level evaluation of detection maps against lesion masks."""
