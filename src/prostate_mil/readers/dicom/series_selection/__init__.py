"""Selection of the T2, high-b DWI and ADC series of a DICOM study."""
