"""DICOM objects that hold a prediction."""
