"""Machine-readable outputs: NIfTI and DICOM."""
