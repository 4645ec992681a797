"""Calibration and aggregation of scores over bags and ensemble members."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from prostate_mil.data.clinical import ClinicalRecord
from prostate_mil.inference.scoring import BagScores
from prostate_mil.model_store.architecture import GRADES
from prostate_mil.model_store.manifest import EnsembleMember, compute_clinical_features

_DECIMALS = 5


def aggregate_scores(
    members: Sequence[EnsembleMember],
    bag_scores: Sequence[BagScores],
    peak_logits: Sequence[float],
    record: ClinicalRecord,
    gland_ml: float,
) -> dict[str, Any]:
    """Return the score fields of a `Result`, averaging logits over bags and risks over members.

    Args:
        members: The members that scored the study.
        bag_scores: The MIL output of each member, or none.
        peak_logits: The detector's peak for each member, or none. It takes the csPCa head's place.
        record: The PSA and age.
        gland_ml: The gland's volume.
    """
    fields: dict[str, Any] = {}
    if record.psa is not None:
        fields |= {"psa": record.psa, "psa_density": record.psa / gland_ml}
    if all(member.has_risk for member in members):
        logits = [[logit] for logit in peak_logits] or [
            score.cspca_logits.tolist() for score in bag_scores if score.cspca_logits is not None
        ]
        fields |= _compute_risks(members, logits, record, gland_ml)
    grade = {}
    if bag_scores:
        bag_probabilities = np.concatenate([score.probabilities for score in bag_scores])
        probabilities = bag_probabilities.mean(axis=0, dtype=float)
        fields |= {f"p_pirads_{g}": value for g, value in zip(GRADES, probabilities, strict=True)}
        class_index = probabilities.argmax()
        fields["pirads_agreement"] = np.mean(bag_probabilities.argmax(axis=1) == class_index)
        grade = {"pirads": GRADES[class_index]}
    return {name: round(float(value), _DECIMALS) for name, value in fields.items()} | grade


def _compute_risks(
    members: Sequence[EnsembleMember],
    member_logits: Sequence[Sequence[float]],
    record: ClinicalRecord,
    gland_ml: float,
) -> dict[str, Any]:
    risks, pass_risks, clinical_risks = [], [], []
    for member, logits in zip(members, member_logits, strict=True):
        mean_logit = float(np.mean(logits))
        risks.append(member.compute_risk(mean_logit, gland_ml))
        pass_risks += [member.compute_risk(logit, gland_ml) for logit in logits]
        if member.clinical and record.psa is not None and record.age is not None:
            features = member.get_image_features(mean_logit, gland_ml)
            clinical_features = compute_clinical_features(record.psa / gland_ml, record.age)
            clinical_risks.append(member.clinical(*features, *clinical_features))
    return {
        "cspca_risk": np.mean(risks),
        "cspca_risk_low": min(pass_risks),
        "cspca_risk_high": max(pass_risks),
    } | ({"cspca_risk_clinical": np.mean(clinical_risks)} if clinical_risks else {})
