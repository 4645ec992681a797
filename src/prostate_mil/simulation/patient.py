"""One simulated patient: images, masks, labels and clinical values."""

from dataclasses import dataclass

import numpy as np

from prostate_mil.data.study import Study, StudyInfo
from prostate_mil.image.geometry import Mask
from prostate_mil.simulation import anatomy, scanner
from prostate_mil.simulation.canvas import Canvas

MAX_PATIENTS = 100_000

_PROBABILITY_BY_PIRADS = {2: 0.35, 3: 0.2, 4: 0.25, 5: 0.2}
_DIAMETER_RANGE_MM_BY_PIRADS = {3: (8, 13), 4: (9, 14), 5: (17, 25)}
_SEVERITY_RANGE_BY_PIRADS = {3: (0.2, 0.45), 4: (0.6, 1.0), 5: (0.6, 1.0)}
_NOISE_SCALE_BY_SITE = {"A": 0.8, "B": 1.0, "C": 1.3}


@dataclass(frozen=True, eq=False)
class Phantom:
    """A simulated study with its ground truth. `lesion` is all zero for PI-RADS 2."""

    study: Study
    zones: Mask
    lesion: Mask
    pirads: int
    cspca: bool
    psa: float
    age: int
    site: str


def make_phantom(index: int, seed: int = 0) -> Phantom:
    """Return the phantom that `index` and `seed` determine.

    For an `index` below `MAX_PATIENTS`, different seeds give different patient IDs.
    """
    rng = np.random.default_rng([seed, index])
    pirads = int(rng.choice(list(_PROBABILITY_BY_PIRADS), p=list(_PROBABILITY_BY_PIRADS.values())))
    site = str(rng.choice(list(_NOISE_SCALE_BY_SITE)))

    grid = scanner.sample_t2_grid(rng)
    center_index = np.array(grid.shape) / 2 - 0.5 + rng.uniform(-1, 1, 3) * (0.7, 8, 8)
    canvas = Canvas(grid, center_index, anatomy.FAT, rng)
    radii_mm = np.array([20, 19, 24]) * rng.uniform(0.8, 1.2) * rng.uniform(0.94, 1.06, 3)
    anatomy.paint_surroundings(canvas, radii_mm, rng)
    zones = anatomy.paint_gland(canvas, radii_mm, rng)
    lesion_mask, cspca = Mask(np.zeros(grid.shape, np.uint8), grid), False
    if pirads > 2:
        lesion = anatomy.Lesion(
            diameter_mm=rng.uniform(*_DIAMETER_RANGE_MM_BY_PIRADS[pirads]),
            severity=rng.uniform(*_SEVERITY_RANGE_BY_PIRADS[pirads]),
        )
        lesion_mask = anatomy.paint_lesion(canvas, zones, lesion, rng)
        # The noise keeps the images from fully determining the label, as with a real biopsy.
        cspca = bool(lesion.severity + rng.normal(0, 0.12) > 0.55)

    patient_id = str((seed + 1) * MAX_PATIENTS + index)
    info = StudyInfo(
        study_id=f"{patient_id}01", patient_id=patient_id, b_value=scanner.B_VALUE, simulated=True
    )
    study = Study(info, *scanner.simulate_scan(canvas, _NOISE_SCALE_BY_SITE[site], rng))
    psa = zones.get_volume_ml() * rng.lognormal(np.log(0.2 if cspca else 0.12), 0.5)
    age = int(np.clip(rng.normal(68 if cspca else 64, 7), 40, 90))
    return Phantom(study, zones, lesion_mask, pirads, cspca, round(psa, 1), age, site)
