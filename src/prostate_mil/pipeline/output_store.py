"""`OutputStore`: the output directory of `prepare` or `predict`, which never loses a result."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from filelock import Timeout

from prostate_mil.data.prepared import PreparedStudy
from prostate_mil.data.series_override import SeriesOverride
from prostate_mil.data.study import Study, StudyInfo
from prostate_mil.errors import InputError, StudyError
from prostate_mil.pipeline.jobs import StudyJob, select_shard
from prostate_mil.pipeline.output_format import OutputFormat
from prostate_mil.pipeline.rejections import Rejection, RejectionLog
from prostate_mil.pipeline.replacement import FinishedStudy
from prostate_mil.pipeline.study_inputs import INPUTS_FILE, read_inputs
from prostate_mil.preprocessing.study import compute_t2_digest
from prostate_mil.readers.discovery import find_studies
from prostate_mil.readers.study_source import StudySource
from prostate_mil.utils.files import (
    encode_file_name,
    list_temporary_paths,
    remove_temporary_paths,
    restore_backup,
    write_atomically,
)
from prostate_mil.utils.locking import lock_output
from prostate_mil.utils.parallel import (
    CRASH_REASON,
    DEFAULT_MAX_WORKERS,
    format_failure_reason,
    run_jobs,
)
from prostate_mil.utils.progress import track_progress
from prostate_mil.utils.serialization import FrozenModel, write_record

log = logging.getLogger(__name__)

ID_COLLISION_MESSAGE = (
    "the output directory has a different scan under this ID. Rename the new scan's files."
)
_RETENTION_MESSAGE = "The stored result is kept; --overwrite replaces it."


def find_sources[R: FrozenModel](
    source: Path,
    series: Path | str | None,
    output: Path,
    format_class: type[OutputFormat[R]],
    overwrite: bool,
) -> list[StudySource]:
    """Return the studies in `source`. A finished one that `series` omits keeps its series."""

    def get_stored_override(study_id: str) -> SeriesOverride | None:
        directory = output / encode_file_name(study_id)
        if overwrite or not (outcome := format_class.read_finished(directory)):
            return None
        inputs = read_inputs(directory)
        return inputs.series if inputs else format_class.get_identity(outcome).series

    series_table = Path(series) if series else None
    return find_studies(source, series_table, get_stored_override=get_stored_override)


@dataclass(frozen=True)
class OutputStore[R: FrozenModel]:
    """Runs jobs into `directory`, with locks, staleness checks and failure records.

    Unless `overwrite` is set, a finished study is never replaced by a failure, by another scan,
    or by a run with fewer inputs or outputs.
    """

    directory: Path
    format: OutputFormat[R]
    overwrite: bool = False

    def run(
        self,
        all_jobs: Sequence[StudyJob],
        shard: str | None,
        workers: int | None,
        default_max_workers: int = DEFAULT_MAX_WORKERS,
    ) -> list[R]:
        """Process the jobs of `shard` that are missing or stale, and rewrite the tables.

        Returns:
            The outcome of each job of `shard`, in order.

        Raises:
            InputError: The directory cannot be used, or a user's file would be replaced.
        """
        digest = self.format.pipeline.digest
        jobs = [job.replace_inputs(pipeline_digest=digest) for job in select_shard(all_jobs, shard)]
        if self._has_header:
            self.format.check_header(self.directory, all_jobs)
        self._check_masks(jobs)
        outcomes = {
            job.info.study_id: outcome
            for job in track_progress(jobs, "Checking finished studies")
            if (outcome := self._load_current(job, self._read_finished(job)))
        }
        if outcomes:
            done = self.format.past_participle
            log.info("%d of %d studies are already %s.", len(outcomes), len(jobs), done)
        pending_jobs = [job for job in jobs if job.info.study_id not in outcomes]
        self._check_user_files(pending_jobs)
        if not self._has_header:
            self.format.write_header(self.directory)
        new_outcomes = run_jobs(
            self._run_job,
            pending_jobs,
            self._record_crash,
            workers,
            default_max_workers,
            isolate=len(jobs) > 1,
        )
        for outcome in track_progress(new_outcomes, "Processing", len(pending_jobs)):
            outcomes[self.format.get_identity(outcome).study_id] = outcome
        self._write_tables()
        return [outcomes[job.info.study_id] for job in jobs]

    @property
    def _has_header(self) -> bool:
        return (self.directory / self.format.header_file).exists()

    @property
    def _rejections(self) -> RejectionLog:
        return RejectionLog(self.directory)

    def _get_study_directory(self, study_id: str) -> Path:
        return self.directory / encode_file_name(study_id)

    def _read_finished(self, job: StudyJob) -> FinishedStudy[R] | None:
        directory = self._get_study_directory(job.info.study_id)
        if not (outcome := self.format.read_finished(directory)):
            return None
        inputs = read_inputs(directory) or self.format.infer_inputs(directory, job)
        outputs = (name for name in self.format.optional_outputs if (directory / name).exists())
        identity = self.format.get_identity(outcome)
        return FinishedStudy(directory, outcome, identity, inputs, frozenset(outputs))

    def _load_current(self, job: StudyJob, finished: FinishedStudy[R] | None) -> R | None:
        """Return the stored outcome if it is current and complete. A failure is always retried."""
        if not (
            finished
            and finished.is_current(job, overwrite=self.overwrite)
            and self.format.is_complete(finished.directory, finished.outcome, job.outputs)
        ):
            return None
        self._rejections.remove(finished.directory, job.origin)
        return finished.outcome

    def _run_job(self, job: StudyJob) -> R:
        directory = self._get_study_directory(job.info.study_id)
        with lock_output(directory):
            restore_backup(directory)
            finished = self._read_finished(job)
            if outcome := self._load_current(job, finished):  # A concurrent run has finished it.
                return outcome
            if not finished:
                self._rejections.clear(directory)
            protected = None if self.overwrite else finished
            study = None
            try:
                job = job.add_source_digest()
                study = job.source.load()
                if protected:
                    info, t2_digest = _identify_study(study)
                    if protected.is_other_scan(job, t2_digest):
                        return self._reject(job, ID_COLLISION_MESSAGE, t2_digest)
                    job = protected.extend_job(job, info, t2_digest)
                    self.format.check_replacement(protected.outcome, job)
                return self._write_study(job, study, protected)
            except OSError:
                raise  # Readers raise StudyError, so this is about the output and ends the run.
            except Exception as error:
                return self._record_failure(job, format_failure_reason(error), study)

    def _write_study(
        self, job: StudyJob, study: Study | PreparedStudy, protected: FinishedStudy[R] | None
    ) -> R:
        if isinstance(study, Study):
            study = self.format.pipeline.prepare(study, job.mask, job.segmenter)
            if job.inputs.gland.kind != "mask":  # A reused outline was passed as a mask.
                metadata = study.metadata.model_copy(update={"gland_source": "segmenter"})
                study = replace(study, metadata=metadata)
        directory = self._get_study_directory(job.info.study_id)
        with write_atomically(directory) as temporary_path:
            outcome = self.format.write_study(job, study, temporary_path)
            write_record(job.inputs, temporary_path / INPUTS_FILE)
            for name in protected.outputs if protected else ():
                if not (temporary_path / name).exists():
                    raise StudyError(f"its {name} output cannot be written again from this input.")
        # An existing header changes only now, so that a run which stores nothing leaves it valid.
        self.format.write_header(self.directory)
        self._rejections.remove(directory, job.origin)
        return outcome

    def _record_crash(self, job: StudyJob) -> R:
        with lock_output(directory := self._get_study_directory(job.info.study_id)):
            restore_backup(directory)
            return self._record_failure(job, CRASH_REASON, None)

    def _record_failure(self, job: StudyJob, reason: str, study: Study | PreparedStudy | None) -> R:
        directory = self._get_study_directory(job.info.study_id)
        if not self.overwrite and self.format.read_finished(directory):
            return self._reject(job, reason)
        with write_atomically(directory) as temporary_path:
            images = study if isinstance(study, Study) else None
            self.format.write_failure(job, reason, images, temporary_path)
        self._rejections.clear(directory)
        return self.format.create_failure(job.info, reason)

    def _reject(self, job: StudyJob, reason: str, other_t2_digest: str | None = None) -> R:
        reason = f"{reason} {_RETENTION_MESSAGE}"
        rejection = Rejection(info=job.info, reason=reason, other_t2_digest=other_t2_digest)
        self._rejections.add(self._get_study_directory(job.info.study_id), job.origin, rejection)
        return self.format.create_failure(job.info, reason)

    def _check_masks(self, jobs: Sequence[StudyJob]) -> None:
        """Reject a `--masks` that lacks finished studies, as it is probably the wrong directory."""
        study_ids = [
            job.info.study_id for job in jobs if job.is_mask_missing and self._read_finished(job)
        ]
        if study_ids and not self.overwrite:
            raise InputError(
                f"--masks has no mask for {len(study_ids)} finished studies, such as "
                f"{study_ids[0]}. Add their masks, or pass --segment-missing to keep them."
            )

    def _check_user_files(self, jobs: Sequence[StudyJob]) -> None:
        """Reject a run that would replace a file which this command did not write."""
        if self.directory.exists() and not self.directory.is_dir():
            raise InputError(f"{self.directory} is a file. The output must be a directory.")
        has_header = self._has_header
        conflicts = [] if has_header else [self.directory / n for n in self.format.table_files]
        for job in jobs:
            directory = self._get_study_directory(job.info.study_id)
            if directory.name in (self.format.header_file, *self.format.table_files):
                raise InputError(f"A study has the name of the output {directory.name}. Rename it.")
            for mask in filter(None, (job.mask, job.lesion_mask)):
                if mask.resolve().is_relative_to(directory.resolve()):
                    raise InputError(f"The mask {mask} would be replaced. Copy it elsewhere first.")
            if not has_header or directory.is_file():
                conflicts.append(directory)
            recorded_files = self.format.get_recorded_files(directory)
            own_files = {INPUTS_FILE, *self.format.study_files, *recorded_files}
            paths = (*directory.glob("[!.]*"), *directory.glob("[!.]*/[!.]*"))
            conflicts += [p for p in paths if p.relative_to(directory).as_posix() not in own_files]
        if conflict := next((path for path in conflicts if path.exists()), None):
            raise InputError(
                f"{conflict} would be replaced, and this command did not write it. Move it, or "
                "choose another output directory."
            )

    def _write_tables(self) -> None:
        """List the studies of every run, so that the last shard to finish completes the tables."""
        header_path = self.directory / self.format.header_file
        with lock_output(header_path):
            for target in set(list_temporary_paths(self.directory).values()) - {header_path}:
                with suppress(Timeout), lock_output(target).acquire(timeout=0):
                    remove_temporary_paths(target)
            outcomes = self._add_rejections(self.format.list_outcomes(self.directory))
            self.format.write_tables(self.directory, outcomes)

    def _add_rejections(self, outcomes: Sequence[R]) -> list[R]:
        """Add a failed row for each rejected scan, and a warning for each failed rerun."""
        identities = [self.format.get_identity(outcome) for outcome in outcomes]
        finished = {identity.study_id for identity in identities if identity.t2_digest is not None}
        digests = {identity.t2_digest for identity in identities}
        rows: list[R] = []
        warnings: dict[str, list[str]] = defaultdict(list)
        for rejection in self._rejections:
            study_id, t2_digest = rejection.info.study_id, rejection.other_t2_digest
            if t2_digest is None and study_id in finished:
                warnings[study_id].append(f"a later run failed: {rejection.reason.rstrip('.')}")
            elif t2_digest is None or t2_digest not in digests:  # Else it has since been stored.
                rows.append(self.format.create_failure(rejection.info, rejection.reason))
        for outcome, identity in zip(outcomes, identities, strict=True):
            if added := warnings.get(identity.study_id):
                update = {"warnings": (*dict(outcome)["warnings"], *added)}
                outcome = outcome.model_copy(update=update)
            rows.append(outcome)
        return sorted(rows, key=lambda row: self.format.get_identity(row).study_id)


def _identify_study(study: Study | PreparedStudy) -> tuple[StudyInfo, str]:
    if isinstance(study, Study):
        return study.info, compute_t2_digest(study.t2)
    return study.metadata.info, study.metadata.t2_digest
