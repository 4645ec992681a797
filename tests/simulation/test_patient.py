import numpy as np

from prostate_mil.image.resampling import resample_volume
from prostate_mil.simulation.patient import make_phantom


def test_make_phantom_is_deterministic_and_patient_id_depends_on_seed(phantom):
    assert np.array_equal(make_phantom(0).study.dwi.array, phantom.study.dwi.array)
    assert make_phantom(0, seed=1).study.info.patient_id != phantom.study.info.patient_id


def test_make_phantom_uses_three_grids_and_physical_adc_units(phantom):
    study = phantom.study
    assert len({volume.grid.shape for volume in (study.t2, study.dwi, study.adc)}) == 3
    adc = resample_volume(study.adc, study.t2.grid).array
    peripheral, transition = (np.median(adc[phantom.zones.array == zone]) for zone in (1, 2))
    assert 1100 < transition < peripheral < 2000


def test_make_phantom_scales_lesion_with_pirads():
    lesions_by_grade = {2: [], 3: [], 4: [], 5: []}
    for phantom in map(make_phantom, range(16)):
        lesion = phantom.lesion.array > 0
        assert lesion.any() == (phantom.pirads > 2)
        assert phantom.zones.array[lesion].all()
        assert lesion.any() or not phantom.cspca
        if lesion.any():
            adc = resample_volume(phantom.study.adc, phantom.lesion.grid).array[lesion].mean()
            lesions_by_grade[phantom.pirads].append((phantom.lesion.get_volume_ml(), adc))
    (_, adc_3), (volume_4, adc_4), (volume_5, _) = (
        np.mean(lesions_by_grade[grade], axis=0) for grade in (3, 4, 5)
    )
    assert adc_4 < adc_3 - 150
    assert volume_5 > 2 * volume_4
