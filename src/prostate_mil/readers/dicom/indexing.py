"""Reading of many DICOM headers, in parallel if there are enough files."""

from collections.abc import Sequence

from joblib import Parallel, cpu_count, delayed

from prostate_mil.readers.dicom.frames import CorruptFile, Frame, Header, read_frames
from prostate_mil.readers.dicom.tags import suppress_pydicom_warnings
from prostate_mil.readers.source_files import SourceFile
from prostate_mil.utils.progress import track_progress

_FILES_PER_BATCH = 250
_MIN_FILES_PER_WORKER = 750
"""Reading fewer headers than this takes less time than starting a worker."""
_MAX_WORKERS = 16


def index_files(files: Sequence[SourceFile]) -> tuple[list[Frame], list[CorruptFile]]:
    """Return every MR frame in `files`, and the DICOM files that are unreadable."""
    starts = range(0, len(files), _FILES_PER_BATCH)
    worker_count = max(1, min(cpu_count(), _MAX_WORKERS, len(files) // _MIN_FILES_PER_WORKER))
    batches = Parallel(worker_count, return_as="generator", batch_size=1)(
        delayed(_index_batch)(files[start : start + _FILES_PER_BATCH]) for start in starts
    )
    frames: list[Frame] = []
    corrupt_files: list[CorruptFile] = []
    headers: dict[Header, Header] = {}
    for batch_frames, batch_corrupt_files in track_progress(
        batches, "Reading headers", len(starts)
    ):
        frames += _intern_headers(batch_frames, headers)
        corrupt_files += batch_corrupt_files
    return frames, corrupt_files


def _index_batch(files: Sequence[SourceFile]) -> tuple[list[Frame], list[CorruptFile]]:
    with suppress_pydicom_warnings():
        results = [result for file in files for result in read_frames(file)]
    frames = [result for result in results if isinstance(result, Frame)]
    corrupt_files = [result for result in results if isinstance(result, CorruptFile)]
    return _intern_headers(frames, {}), corrupt_files


def _intern_headers(frames: list[Frame], headers: dict[Header, Header]) -> list[Frame]:
    """Return `frames` with equal headers replaced by one instance, which `headers` caches."""
    return [
        frame._replace(header=headers.setdefault(frame.header, frame.header)) for frame in frames
    ]
