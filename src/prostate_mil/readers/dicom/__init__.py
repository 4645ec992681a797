"""DICOM indexing, series classification and pixel decoding."""
