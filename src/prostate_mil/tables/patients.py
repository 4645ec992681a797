"""Grouping of studies by patient, for data splits and confidence intervals."""

from collections.abc import Iterable, Sequence

from scipy.cluster.hierarchy import DisjointSet

from prostate_mil.data.clinical import ClinicalRecord
from prostate_mil.data.study import StudyInfo
from prostate_mil.tables.matching import get_patient_ids


def group_by_patient(
    studies: Sequence[StudyInfo], records: Iterable[ClinicalRecord], t2_digests: Sequence[str] = ()
) -> list[str]:
    """Return one patient ID per study.

    Studies that share a patient ID, in their images or in `records`, or an entry of `t2_digests`
    form a group. Each gets the lexicographically smallest patient ID of its group.
    """
    groups = DisjointSet(range(len(studies)))
    first_index_by_key: dict[str, int] = {}
    patient_ids = []
    for study_index, (study, record) in enumerate(zip(studies, records, strict=True)):
        normalized_ids = get_patient_ids(study.study_id, study.patient_id, record.patient_id)
        for key in filter(None, (*normalized_ids, *t2_digests[study_index : study_index + 1])):
            groups.merge(study_index, first_index_by_key.setdefault(key, study_index))
        is_placeholder = study.patient_id == study.study_id
        patient_ids.append((is_placeholder and record.patient_id) or study.patient_id)
    patient_id_by_root = {
        groups[min(group)]: min(patient_ids[study_index] for study_index in group)
        for group in groups.subsets()
    }
    return [patient_id_by_root[groups[study_index]] for study_index in range(len(studies))]
