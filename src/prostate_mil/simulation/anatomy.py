"""A synthetic pelvis: the gland, the surrounding organs, benign findings and lesions.

The order of random draws determines the phantom for a seed, and must not change.
"""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from prostate_mil.data.prepared import PERIPHERAL_ZONE, TRANSITION_ZONE
from prostate_mil.image.geometry import Mask
from prostate_mil.simulation.canvas import Canvas, ScalarField, Tissue

FAT = Tissue(t2=560, b0=40, adc=500)
_MUSCLE = Tissue(95, 90, 1350)
_URINE = Tissue(900, 900, 3000)
_GAS = Tissue(15, 5, 100)
_CORTICAL_BONE = Tissue(50, 15, 300)
_MARROW = Tissue(400, 45, 450)
_SEMINAL_VESICLE = Tissue(620, 560, 1900)
_RECTAL_WALL = Tissue(170, 260, 1200)
_BLADDER_WALL = Tissue(150, 190, 1500)
_URETHRA = Tissue(190, 200, 1450)
_CAPSULE = Tissue(170, 220, 1400)
_NODULE_CAPSULE = Tissue(110, 200, 1250)
_FIBROMUSCULAR_STROMA = Tissue(110, 130, 950)


@dataclass(frozen=True)
class Lesion:
    """The parameters of a simulated lesion."""

    diameter_mm: float
    severity: float
    """From 0 to 1. A higher value lowers the T2 signal and the ADC, and raises the DWI signal."""


def paint_surroundings(canvas: Canvas, radii_mm: np.ndarray, rng: Generator) -> None:
    """Paint the muscles, bones and organs around a gland with the semi-axes `radii_mm`."""
    superior, posterior, left = radii_mm
    for side in (-1, 1):
        pelvic_wall = side * (left + rng.uniform(21, 26))
        canvas.paint_ellipsoid(_MUSCLE, (-5, -2, pelvic_wall), (70, 44, 13), 0.8)
        canvas.paint_ellipsoid(_MUSCLE, (-superior, 6, side * (0.75 * left + 5)), (24, 26, 4.5))
        canvas.paint_ellipsoid(_MUSCLE, (0, 70, side * 45), (90, 18, 38), 1)
        canvas.paint_ellipsoid(_MUSCLE, (-10, -posterior - 42, side * 36), (50, 17, 28), 1)
        for bone_position, bone_radii in [
            ((-6, -posterior - 24, side * 17), (22, 8, 16)),
            ((9, -8, pelvic_wall + side * 29), (23,) * 3),
        ]:
            canvas.paint_ellipsoid(_CORTICAL_BONE, bone_position, np.add(bone_radii, 2))
            canvas.paint_ellipsoid(_MARROW, bone_position, bone_radii)
        vesicle_position = (superior + 4, 0.75 * posterior, side * 13)
        canvas.paint_ellipsoid(_SEMINAL_VESICLE, vesicle_position, (8, 6, 13), 1.5)
    radius = rng.uniform(10, 16)
    rectum_position = (0, posterior + radius + 1.5, rng.normal(0, 1.5))
    canvas.paint_ellipsoid(_RECTAL_WALL, rectum_position, (120, radius, radius * 1.15), 0.8)
    canvas.paint_ellipsoid(_GAS, rectum_position, (110, radius - 4, radius * 1.15 - 4), 1.2)
    bladder_radii = np.array([20, 24, 28]) * rng.uniform(0.85, 1.2)
    bladder_position = (superior + bladder_radii[0] - 3, -0.5 * posterior, 0)
    canvas.paint_ellipsoid(_BLADDER_WALL, bladder_position, bladder_radii + 4)
    canvas.paint_ellipsoid(_URINE, bladder_position, bladder_radii)
    canvas.paint_ellipsoid(_URETHRA, (-superior - 6, 0, 0), (14, 7, 7))
    canvas.tissue_maps[:2] *= 1 + 0.11 * canvas.sample_texture(2.0)


def paint_gland(canvas: Canvas, radii_mm: np.ndarray, rng: Generator) -> Mask:
    """Paint a gland with the semi-axes `radii_mm` and its benign findings, and return its zones."""
    gland_region = canvas.create_ellipsoid((0, 0, 0), radii_mm, 0.4)
    gland = gland_region.to_field(canvas.grid)
    canvas.paint_ellipsoid(_CAPSULE, (0, 0, 0), radii_mm + 1, 0.4)
    canvas.paint_region(
        gland_region, Tissue(rng.uniform(480, 680), rng.uniform(480, 560), rng.uniform(1550, 1900))
    )
    transition_position = radii_mm * (0.15, -0.27, 0)
    transition_radii = radii_mm * rng.uniform(0.66, 0.8) * (1.15, 1, 0.95)
    transition_region, pseudocapsule = (
        canvas.create_ellipsoid(transition_position, radii).apply_mask(gland)
        for radii in (transition_radii, transition_radii + 1)
    )
    canvas.paint_region(pseudocapsule, _CAPSULE)
    canvas.paint_region(
        transition_region,
        Tissue(rng.uniform(270, 350), rng.uniform(350, 410), rng.uniform(1250, 1450)),
    )
    transition = transition_region.to_field(canvas.grid)
    labels = np.where(transition > 0.5, TRANSITION_ZONE, PERIPHERAL_ZONE * (gland > 0.5))
    zones = Mask(labels.astype(np.uint8), canvas.grid)

    stroma = canvas.create_ellipsoid(radii_mm * (0, -0.95, 0), radii_mm * (0.7, 0.2, 0.35))
    canvas.paint_region(stroma.apply_mask(gland), _FIBROMUSCULAR_STROMA)
    _paint_benign_findings(canvas, zones, gland - transition, transition, rng)
    texture = canvas.sample_texture(1.5) * (0.06 * gland + 0.1 * transition)
    map_weights = np.reshape([1, 0.4, 0.5], (3, 1, 1, 1)).astype(np.float32)
    canvas.tissue_maps *= 1 + texture * map_weights
    return zones


def _paint_benign_findings(
    canvas: Canvas, zones: Mask, peripheral: ScalarField, transition: ScalarField, rng: Generator
) -> None:
    """Paint findings that mimic cancer in one or two sequences, but not in shape and all three."""
    transition_indices = np.argwhere(zones.array == TRANSITION_ZONE)
    for _ in range(rng.integers(3, 8)):
        position = canvas.to_position_mm(rng.choice(transition_indices))
        radius = rng.uniform(3, 6.5)
        stromal = Tissue(rng.uniform(190, 260), rng.uniform(200, 290), rng.uniform(600, 1000))
        glandular = Tissue(rng.uniform(400, 620), 480, rng.uniform(1550, 1950))
        capsule = canvas.create_ellipsoid(position, radius + 1, 0.1).apply_mask(transition)
        canvas.paint_region(capsule, _NODULE_CAPSULE)
        nodule = canvas.create_ellipsoid(position, radius, 0.1).apply_mask(transition)
        canvas.paint_region(nodule, stromal if rng.random() < 0.4 else glandular)
    if rng.random() < 0.4:
        position = canvas.to_position_mm(rng.choice(transition_indices))
        calcification = canvas.create_ellipsoid(position, rng.uniform(2, 3.5))
        tissue = Tissue(50, 50, rng.uniform(350, 700))
        canvas.paint_region(calcification.apply_mask(transition), tissue)
    if rng.random() < 0.4:
        position = canvas.to_position_mm(rng.choice(np.argwhere(zones.array == PERIPHERAL_ZONE)))
        radii = (9, 9, rng.uniform(2.5, 5))
        inflammation = canvas.create_ellipsoid(position, radii, 1, edge_width_mm=4)
        tissue = Tissue(340, 400, rng.uniform(1300, 1500))
        canvas.paint_region(inflammation.apply_mask(peripheral), tissue)


def paint_lesion(canvas: Canvas, zones: Mask, lesion: Lesion, rng: Generator) -> Mask:
    """Paint `lesion` away from base and apex, usually in the peripheral zone. Return its mask."""
    zone = PERIPHERAL_ZONE if rng.random() < 0.7 else TRANSITION_ZONE
    zone_indices = np.argwhere(zones.array == zone)
    slice_indices = zone_indices[:, 0]
    low, high = np.percentile(slice_indices, (15, 85))
    candidate_indices = zone_indices[(low <= slice_indices) & (slice_indices <= high)]
    position = 0.92 * canvas.to_position_mm(rng.choice(candidate_indices))
    radii = lesion.diameter_mm / 2 * rng.uniform(0.85, 1.1, 3)
    gland = zones.array.astype(bool).astype(np.float32)
    region = canvas.create_ellipsoid(position, radii, 0.6, edge_width_mm=1.8).apply_mask(gland)
    severity = lesion.severity
    tissue = Tissue(270 - 110 * severity, 400 - 30 * severity, 1300 - 650 * severity)
    canvas.paint_region(region, tissue)
    return Mask(region.to_field(canvas.grid).round().astype(np.uint8), canvas.grid)
