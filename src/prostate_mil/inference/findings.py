"""The attention map, and the ranked list of regions that received the most attention."""

from typing import Any, Literal

import numpy as np
from scipy import ndimage

from prostate_mil.data.prepared import PERIPHERAL_ZONE, PreparedStudy
from prostate_mil.image.geometry import Floats, Mask, Shape, Volume
from prostate_mil.image.resampling import resample_volume
from prostate_mil.inference.result import Finding
from prostate_mil.patches.bag import Indices, get_patch_box

MAX_FINDINGS = 5

_MERGE_DISTANCE_MM = 10.0
_MIN_REGION_RADIUS_MM, _MAX_REGION_RADIUS_MM = 1.8, 20.0
_MIN_PEAK_CONTRAST_RATIO = 1.4
_MIDLINE_TOLERANCE_MM = 2.5
_LEVELS: tuple[Literal["apex", "mid", "base"], ...] = ("apex", "mid", "base")


def compute_attention_map(
    study: PreparedStudy, corners: Indices, shape: Shape, attention_weights: Floats
) -> Volume:
    """Return the sum of the patches' attention weights, each tapered by a sine window.

    The map is scaled to a maximum of 1, and is 0 outside `study.region`.
    """
    rows, columns = (np.sin(np.pi * (np.arange(size) + 0.5) / size) for size in shape[1:])
    window = np.outer(rows, columns).astype(np.float32)
    attention = np.zeros(study.grid.shape, np.float32)
    for corner, weight in zip(corners, attention_weights.astype(np.float32), strict=True):
        attention[get_patch_box(corner, shape)] += weight * window
    attention *= study.region.array > 0
    return Volume(attention / attention.max(), study.grid)


def find_regions(
    study: PreparedStudy, heatmap: Volume, corners: Indices, shape: Shape, attention_weights: Floats
) -> tuple[Finding, ...]:
    """Return up to `MAX_FINDINGS` regions, ranked by their total attention weight.

    Each patch is assigned to its peak in the smoothed `heatmap`. Peaks that are close together,
    or in the same connected region, are merged into the highest.
    """
    masked = np.where(study.region.array > 0, heatmap.array, np.float32(-1))
    peaks = [
        corner + np.unravel_index(masked[get_patch_box(corner, shape)].argmax(), shape)
        for corner in corners
    ]
    regions: list[tuple[Indices, Mask]] = []
    region_weights: list[float] = []
    for patch_index in np.argsort([-masked[tuple(peak)] for peak in peaks], kind="stable"):
        peak = peaks[patch_index]
        if masked[tuple(peak)] < 0:
            continue
        for region_index, (region_peak, region) in enumerate(regions):
            if _is_in_region(study, peak, region_peak, region):
                region_weights[region_index] += attention_weights[patch_index]
                break
        else:
            regions.append((peak, _grow_region(study, heatmap, peak)))
            region_weights.append(attention_weights[patch_index])
    ranking = np.argsort(np.negative(region_weights), kind="stable")[:MAX_FINDINGS].tolist()
    return tuple(
        _build_finding(study, regions[index][0], regions[index][1], rank, region_weights[index])
        for rank, index in enumerate(ranking, start=1)
    )


def _is_in_region(study: PreparedStudy, peak: Indices, region_peak: Indices, region: Mask) -> bool:
    if np.linalg.norm((peak - region_peak) * study.grid.spacing_mm) < _MERGE_DISTANCE_MM:
        return True
    position = study.grid.to_lps(peak)
    index = np.rint(region.grid.to_index(position)).astype(int)
    return bool(region.grid.contains(position) and region.array[tuple(index)])


def _grow_region(study: PreparedStudy, heatmap: Volume, peak: Indices) -> Mask:
    """Return the voxels connected to `peak` that reach half its height above the zone's median."""
    max_radius = np.rint(_MAX_REGION_RADIUS_MM / heatmap.grid.spacing_mm).astype(int)
    start = np.maximum(peak - max_radius, 0)
    box = get_patch_box(start, tuple(peak + max_radius + 1 - start))
    crop, in_region = heatmap.crop_to_box(box), study.region.array[box] > 0
    peak_value, peak_in_crop = heatmap.array[tuple(peak)], tuple(peak - start)
    in_zone = study.region.array[::2, ::4, ::4] == study.region.array[tuple(peak)]
    zone_median = np.median(heatmap.array[::2, ::4, ::4][in_zone]) if in_zone.any() else 0
    # Without the contrast ratio, the region of a weak peak would cover half of its zone.
    threshold = max((peak_value + zone_median) / 2, _MIN_PEAK_CONTRAST_RATIO * zone_median)
    # Voxels above `peak_value` belong to another finding.
    is_candidate = (threshold <= crop.array) & (crop.array <= peak_value)
    min_radius = np.rint(_MIN_REGION_RADIUS_MM / heatmap.grid.spacing_mm - 0.5).astype(int)
    core_box = get_patch_box(np.maximum(peak_in_crop - min_radius, 0), tuple(2 * min_radius + 1))
    is_candidate[core_box] = True
    components, _ = ndimage.label(in_region & is_candidate)
    return Mask((components == components[peak_in_crop]).view(np.uint8), crop.grid)


def _build_finding(
    study: PreparedStudy, peak: Indices, region: Mask, rank: int, attention_weight: float
) -> Finding:
    is_peripheral = bool(study.region.array[tuple(peak)] == PERIPHERAL_ZONE)
    return Finding(
        rank=rank,
        **describe_location(study, peak, is_peripheral),
        size_mm=round(float(np.cbrt(6000 * region.get_volume_ml() / np.pi)), 1),
        mean_adc=measure_mean_adc(study, region),
        attention_share=round(float(attention_weight), 4),
    )


def describe_location(study: PreparedStudy, index: Indices, is_peripheral: bool) -> dict[str, Any]:
    """Return the fields of a `Location`, except its rank, for the voxel at `index`."""
    position = study.grid.to_lps(index)
    gland = study.display_images.gland  # A recipe may truncate `study.gland`; this one is complete.
    slice_index, _, column = gland.grid.to_index(position)
    relative_height = np.clip((slice_index + 0.5) / gland.grid.shape[0], 0, 0.999)
    midline = np.average(range(gland.grid.shape[2]), weights=np.count_nonzero(gland.array, (0, 1)))
    left_mm = (column - midline) * gland.grid.spacing_mm[2]
    is_midline = abs(left_mm) < _MIDLINE_TOLERANCE_MM
    has_zones = study.metadata.volumes.transition_zone_ml is not None
    return {
        "position_lps_mm": tuple(position.round(2).tolist()),
        "slice": study.display_images.get_slice_number(position),
        "side": "midline" if is_midline else "left" if left_mm > 0 else "right",
        "zone": ("peripheral" if is_peripheral else "transition") if has_zones else None,
        "level": _LEVELS[int(3 * relative_height)],
    }


def measure_mean_adc(study: PreparedStudy, region: Mask) -> int:
    """Return the scanner's mean ADC in `region`."""
    region = region.crop_to_labels()
    adc = resample_volume(study.display_images.adc, region.grid).array[region.array > 0]
    return round(float(adc.mean()))
