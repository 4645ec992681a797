"""The rules by which a job keeps, extends or replaces the finished study under its ID."""

from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from prostate_mil.data.study import StudyInfo
from prostate_mil.errors import StudyError
from prostate_mil.pipeline.jobs import DICOM_ORIGIN, StudyJob
from prostate_mil.pipeline.output_format import StudyIdentity
from prostate_mil.pipeline.study_inputs import OPTIONAL_FIELDS, StudyInputs
from prostate_mil.readers.study_source import StudySource
from prostate_mil.writers.nifti import GLAND_FILE, LESIONS_FILE


@dataclass(frozen=True)
class FinishedStudy[R]:
    """A study that an earlier run stored successfully."""

    directory: Path
    outcome: R
    identity: StudyIdentity
    inputs: StudyInputs
    outputs: frozenset[str]
    """The optional outputs that it has."""

    def is_current(self, job: StudyJob, *, overwrite: bool) -> bool:
        """Return whether `job` has no input that differs from the stored ones.

        An input that `job` omits counts as unchanged, unless `overwrite` is set.
        """
        if overwrite and self.outputs - job.outputs:
            return False
        inputs = job.inputs if overwrite else self._inherit_optional_inputs(job).inputs
        fields = ("pipeline_digest", *OPTIONAL_FIELDS)
        if any(getattr(inputs, name) != getattr(self.inputs, name) for name in fields):
            return False
        if inputs.gland != self.inputs.gland and (overwrite or not self._is_gland_omitted(job)):
            return False
        if inputs.source_fingerprint == self.inputs.source_fingerprint:
            return True
        with suppress(StudyError):
            if self.inputs.source_digest:
                return job.add_source_digest().inputs.source_digest == self.inputs.source_digest
        return False

    def is_other_scan(self, job: StudyJob, t2_digest: str) -> bool:
        """Return whether `job`, whose T2 has `t2_digest`, may be about another patient.

        The only accepted cause of a different T2 is another series of the same study.
        """
        if self.identity.t2_digest in ("", t2_digest):
            return False
        previous_series = self.identity.series.t2_series
        if job.info.t2_series == previous_series:
            return True
        if job.origin == DICOM_ORIGIN:
            return False
        is_selected = any(s and s.t2_series for s in (job.inputs.series, self.inputs.series))
        is_listed = not isinstance(job.source, StudySource) or job.source.has_file(previous_series)
        return not (is_selected and is_listed)

    def extend_job(self, job: StudyJob, info: StudyInfo, t2_digest: str) -> StudyJob:
        """Return `job` with the stored inputs and outputs that it omits.

        Raises:
            StudyError: The study, loaded as `info`, has lost its DWI. Or `job` reads a cohort,
                which cannot take the stored gland or series.
        """
        if self.identity.series.dwi_series and not info.dwi_series:
            raise StudyError("its DWI is now missing or unusable.")
        job = replace(self._inherit_optional_inputs(job), outputs=job.outputs | self.outputs)
        if job.inputs.lesion_digest and not job.lesion_mask:
            job = replace(job, lesion_mask=self.directory / LESIONS_FILE)
        gland = self.inputs.gland
        if not isinstance(job.source, StudySource):
            if gland.has_priority_over(job.inputs.gland) and (gland.kind == "mask" or gland.digest):
                raise StudyError(f"it was scored with your {gland.kind}, and the cohort was not.")
            if self.inputs.series and not job.inputs.series:
                raise StudyError(
                    "it was scored with your series selection, and the cohort was not."
                )
            return job
        is_valid = gland.kind == "mask" or t2_digest == self.identity.t2_digest
        if is_valid and gland != job.inputs.gland and self._is_gland_omitted(job):
            return replace(job, mask=self.directory / GLAND_FILE).replace_inputs(gland=gland)
        return job

    def _inherit_optional_inputs(self, job: StudyJob) -> StudyJob:
        omitted = [name for name in OPTIONAL_FIELDS if getattr(job.inputs, name) is None]
        return job.replace_inputs(**{name: getattr(self.inputs, name) for name in omitted})

    def _is_gland_omitted(self, job: StudyJob) -> bool:
        """Return whether `job` leaves the gland to the stored study. A cohort has its own."""
        gland = job.inputs.gland
        # A release with new built-in weights does not make finished studies stale.
        is_omitted = gland.kind == "builtin" or self.inputs.gland.has_priority_over(gland)
        return is_omitted and isinstance(job.source, StudySource)
