"""A volume that is stored in one NIfTI, NRRD or MHA file."""

from dataclasses import dataclass

from pydicom import Dataset

from prostate_mil.image.geometry import Volume
from prostate_mil.image.io import is_phantom, read_volume, translate_read_errors
from prostate_mil.readers.source_files import FileHasher, SourceFile


@dataclass(frozen=True)
class ImageFile:
    file: SourceFile

    def read(self) -> Volume:
        """Decode the voxels, or raise `StudyError`."""
        with translate_read_errors(self.file.location), self.file.open_as_path() as path:
            return read_volume(path)

    def read_headers(self) -> list[Dataset]:
        """Return an empty list, since the file has no DICOM headers."""
        return []

    def is_phantom(self) -> bool:
        """Return whether the file's header marks it as simulated."""
        with translate_read_errors(self.file.location), self.file.open_as_path() as path:
            return is_phantom(path)

    def hash_content(self, hash_file: FileHasher) -> str:
        """Return the digest of the file's bytes, or raise `StudyError`."""
        with translate_read_errors(self.file.location):
            return hash_file(self.file)
