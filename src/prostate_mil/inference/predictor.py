"""Prediction on prepared studies with a loaded model."""

from pathlib import Path

import numpy as np

from prostate_mil.data.clinical import ClinicalRecord
from prostate_mil.data.prepared import PreparedStudy
from prostate_mil.errors import StudyError
from prostate_mil.image.geometry import Volume
from prostate_mil.inference.aggregation import aggregate_scores
from prostate_mil.inference.candidates import extract_candidates
from prostate_mil.inference.domain import get_domain_warnings
from prostate_mil.inference.ensemble import Ensemble, EnsembleScores
from prostate_mil.inference.findings import compute_attention_map, find_regions
from prostate_mil.inference.lesions import describe_lesions
from prostate_mil.inference.prediction import Prediction
from prostate_mil.inference.result import Finding, Provenance, Result
from prostate_mil.model_store.manifest import Manifest
from prostate_mil.networks.device import DeviceConfig
from prostate_mil.version import __version__


class Predictor:
    """Holds the networks of every ensemble member, and scores studies with them."""

    def __init__(
        self, model_directory: Path, manifest: Manifest, device_config: DeviceConfig
    ) -> None:
        self.manifest, self.device_config = manifest, device_config
        self._ensemble = Ensemble(
            model_directory, manifest.members, manifest.architecture, manifest.bags, device_config
        )

    def __call__(
        self, study: PreparedStudy, record: ClinicalRecord, seen_in_training: bool | None = None
    ) -> Prediction:
        """Score `study`, using the PSA and age in `record` where it has them.

        Raises:
            StudyError: If the network's output is not finite.
        """
        manifest, metadata = self.manifest, study.metadata
        manifest.check_recipe(metadata.recipe, f"Study {metadata.info.study_id}")
        scores = self._ensemble.score_study(study)
        study, covering, gland_ml = scores.study, scores.covering, metadata.volumes.gland_ml
        score_fields = aggregate_scores(
            manifest.members, scores.bag_scores, scores.peak_logits, record, gland_ml
        )
        if not np.isfinite(list(score_fields.values())).all():
            raise StudyError("the network's output is not finite.")
        attention, findings = self._explain_attention(scores)
        detection = extract_candidates(study.heatmap) if manifest.has_detector else None
        series_fields = {"t2_series", "dwi_series", "adc_series", "b_value", "derived"}
        result = Result.from_info(
            metadata.info,
            status="ok",
            **score_fields,
            **metadata.volumes.model_dump(),
            cspca_threshold=manifest.threshold and manifest.threshold.risk,
            cspca_target_sensitivity=manifest.threshold and manifest.threshold.sensitivity,
            diffusion_shift_mm=metadata.diffusion_shift_mm,
            seen_in_training=seen_in_training,
            warnings=(*metadata.warnings, *get_domain_warnings(manifest, metadata)),
            model_caveat=manifest.caveat,
            findings=findings,
            lesions=detection and describe_lesions(study, detection),
            provenance=Provenance(
                software_version=__version__,
                model_id=manifest.model_id,
                precision=self.device_config.precision,
                device=self.device_config.device.type,
                **metadata.info.model_dump(include=series_fields),
                t2_digest=metadata.t2_digest,
                gland_source=metadata.gland_source,
                members=len(manifest.members),
                bags=len(covering.bags),
                patches=len(covering.corners),
            ),
        )
        return Prediction(result, study, attention, covering, detection)

    def _explain_attention(self, scores: EnsembleScores) -> tuple[Volume, tuple[Finding, ...]]:
        """Return the attention map and its regions, which are empty without a MIL network."""
        study = scores.study
        if not scores.bag_scores:
            return Volume(np.zeros(study.grid.shape, np.float32), study.grid), ()
        weights = np.mean([score.attention for score in scores.bag_scores], axis=0)
        patches = scores.covering.corners, self.manifest.bags.patch_shape, weights
        findings = find_regions(study, scores.smoothed_heatmap, *patches)
        return compute_attention_map(study, *patches), findings
