"""The risk of a detector model, fitted to out-of-fold peak logits."""

from collections.abc import Mapping

from prostate_mil.model_store.manifest import EnsembleMember, Threshold
from prostate_mil.training import calibration
from prostate_mil.training.splits import LabeledStudy


def fit_member_risk(
    member: EnsembleMember, peak_logits: Mapping[LabeledStudy, float], sensitivity: float
) -> tuple[EnsembleMember, Threshold | None]:
    """Return `member` with its calibration and clinical model, and its threshold.

    Args:
        member: A member whose detector was trained on csPCa.
        peak_logits: For each study with a csPCa label, the peak of a detector that was not trained
            on it. The studies that `member` will be evaluated on must be excluded.
        sensitivity: The sensitivity that the threshold must reach on those studies.
    """
    inputs = [(logit, s.study.metadata.volumes.gland_ml) for s, logit in peak_logits.items()]
    features = [member.get_image_features(*values) for values in inputs]
    labels = [bool(labeled.record.cspca) for labeled in peak_logits]
    models = {
        "calibration": calibration.fit_calibration(features, labels),
        "clinical": calibration.fit_clinical_model(list(peak_logits), features),
    }
    member = member.model_copy(update=models)
    risks = [member.compute_risk(*values) for values in inputs]
    return member, calibration.select_threshold(risks, labels, sensitivity)
