"""Study discovery among NIfTI, NRRD and MHA files."""
