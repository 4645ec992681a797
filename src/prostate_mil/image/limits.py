"""Input size limits, checked before allocation. All are far above the sizes of real scans."""

from prostate_mil.errors import StudyError

MAX_VOXELS = 250_000_000
MAX_FRAMES_PER_FILE = 20_000
MAX_HEADER_BYTES = 32 * 2**20
MAX_FILE_BYTES = 2 * 2**30
MAX_ARCHIVE_BYTES = 2**40
MAX_COMPRESSION_RATIO = 200
"""Applies to a zip with more than `MAX_HEADER_BYTES` of content. Scans compress about 3:1."""


def check_voxel_count(count: int, subject: str) -> None:
    """Raise `StudyError`, naming `subject`, if `count` exceeds `MAX_VOXELS`."""
    if count > MAX_VOXELS:
        raise StudyError(
            f"{subject} declares {count:,} voxels, over the limit of {MAX_VOXELS:,}. "
            "If its header is not corrupt, crop it to the pelvis."
        )
