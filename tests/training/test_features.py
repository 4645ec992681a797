from types import SimpleNamespace

import torch

from prostate_mil.cohort.store import Cohort
from prostate_mil.data.clinical import ClinicalRecord
from prostate_mil.data.study import StudyInfo
from prostate_mil.model_store.architecture import Architecture
from prostate_mil.networks.mil import MILModel_3D
from prostate_mil.training.features import FeatureStore
from prostate_mil.training.settings import TrainSettings
from prostate_mil.training.splits import LabeledStudy, MemberSplit
from tests.support import TINY_SETTINGS


def test_feature_store_uses_ascii_file_names_for_non_ascii_study_ids(cohort, tmp_path):
    stored = Cohort.open(cohort).usable_studies()[0]
    studies = [
        LabeledStudy(
            SimpleNamespace(
                info=StudyInfo(study_id=study_id, patient_id=study_id),
                metadata=stored.metadata,
                load_patch_source=stored.load_patch_source,
            ),
            ClinicalRecord(cspca=True),
            study_id,
        )
        for study_id in ("Müller", "Möller")
    ]
    settings, features = TrainSettings(**TINY_SETTINGS), FeatureStore(tmp_path)
    network = MILModel_3D.from_architecture(settings.extract_settings(Architecture))
    features.encode_studies(network, MemberSplit(studies, [], []), settings, [0])
    assert [path.name.isascii() for path in tmp_path.iterdir()] == [True, True]
    assert not torch.equal(features[studies[0]], features[studies[1]])
