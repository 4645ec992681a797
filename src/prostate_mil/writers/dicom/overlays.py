"""DICOM objects that viewers overlay on the T2: a Segmentation and a Parametric Map."""

from typing import Any, NamedTuple

import highdicom as hd
import numpy as np
from numpy.typing import NDArray
from PIL import ImageColor
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

from prostate_mil.data.prepared import PERIPHERAL_ZONE, TRANSITION_ZONE
from prostate_mil.image.geometry import Floats
from prostate_mil.image.resampling import resample_mask
from prostate_mil.inference.lesions import rank_lesions
from prostate_mil.inference.prediction import Prediction
from prostate_mil.inference.result import Finding, Lesion, Provenance, Region
from prostate_mil.reports.colors import LINE_COLORS
from prostate_mil.writers.dicom.concepts import LESION_CODE, MANUFACTURER, REGION_CODE, ZONE_CODES
from prostate_mil.writers.dicom.source import SourceSeries
from prostate_mil.writers.nifti import (
    resample_gland_to_source,
    resample_map_to_source,
    resample_region,
)

_MAX_STORED_ATTENTION = 10_000


class _Segment(NamedTuple):
    label: str
    property_type: Code
    color_name: str
    mask: NDArray[np.bool_]
    """One value per voxel of the analyzed region."""


def build_segmentation(
    prediction: Prediction, source: SourceSeries, **series_attributes: Any
) -> hd.seg.Segmentation:
    """Return a Segmentation of the zones (or the gland, without zones) and each region."""
    result, gland = prediction.result, resample_gland_to_source(prediction.study.display_images)
    region = resample_mask(resample_region(prediction.study), gland.grid)
    region_indices = np.unravel_index(np.flatnonzero(region.array > 0), gland.grid.shape)
    labels, positions_lps_mm = (
        gland.array[region_indices],
        gland.grid.to_lps(np.transpose(region_indices)),
    )
    segments = [_Segment("Prostate", ZONE_CODES[None], "gland", labels > 0)]
    if result.transition_zone_ml is not None:
        segments = [
            _Segment(
                "Peripheral zone", ZONE_CODES["peripheral"], "gland", labels == PERIPHERAL_ZONE
            ),
            _Segment(
                "Transition zone", ZONE_CODES["transition"], "zone", labels == TRANSITION_ZONE
            ),
        ]
    if prediction.detection:
        ranks = resample_mask(rank_lesions(prediction.detection), gland.grid).array[region_indices]
        segments += [
            _Segment(format_region_label(lesion), LESION_CODE, "region", ranks == lesion.rank)
            for lesion in result.lesions or ()
        ]
    else:
        segments += [
            _Segment(
                format_region_label(finding),
                REGION_CODE,
                "region",
                _compute_sphere_mask(positions_lps_mm, finding),
            )
            for finding in result.findings
        ]
    masks = np.zeros((len(segments), *gland.grid.shape), np.uint8)
    for mask, segment in zip(masks, segments, strict=True):
        mask[region_indices] = segment.mask
    descriptions = [
        _describe_segment(segment_number, segment, result.provenance)
        for segment_number, segment in enumerate(segments, 1)
    ]
    return hd.seg.Segmentation(
        **source.build_frame_arguments(np.moveaxis(masks, 0, -1)),
        segmentation_type="BINARY",
        segment_descriptions=descriptions,
        # Some viewers misplace a segmentation whose empty frames are omitted.
        omit_empty_frames=False,
        content_label="PROSTATE",
        **series_attributes,
    )


def _describe_segment(
    segment_number: int, segment: _Segment, provenance: Provenance
) -> hd.seg.SegmentDescription:
    categories = {
        REGION_CODE: codes.SCT.SpatialAndRelationalConcept,
        LESION_CODE: codes.SCT.MorphologicallyAbnormalStructure,
    }
    algorithm_type, algorithm = (
        "AUTOMATIC",
        (MANUFACTURER, codes.DCM.ArtificialIntelligence, provenance.software_version),
    )
    if provenance.gland_source == "supplied" and segment.property_type not in categories:
        # The origin of a supplied mask is unknown, and DICOM has no algorithm type for that.
        algorithm_type, algorithm = "SEMIAUTOMATIC", ("Supplied mask", codes.SCT.Unknown, "unknown")
    return hd.seg.SegmentDescription(
        segment_number,
        segment.label,
        categories.get(segment.property_type, codes.SCT.AnatomicalStructure),
        segment.property_type,
        algorithm_type,
        hd.AlgorithmIdentificationSequence(*algorithm),
        tracking_uid=hd.UID(),
        tracking_id=segment.label,
        display_color=hd.color.CIELabColor.from_rgb(
            *ImageColor.getrgb(LINE_COLORS[segment.color_name])[:3]
        ),
    )


def format_region_label(finding: Region) -> str:
    """Return the label that identifies `finding` in the segmentation and the report."""
    return f"{'Lesion' if isinstance(finding, Lesion) else 'Region of attention'} {finding.rank}"


def _compute_sphere_mask(positions_lps_mm: Floats, finding: Finding) -> NDArray[np.bool_]:
    """Return which `positions_lps_mm` lie in a sphere of diameter `finding.size_mm`.

    The position nearest to the center is always included, so the mask is never empty.
    """
    offset_mm = positions_lps_mm - finding.position_lps_mm
    squared_distance = np.einsum("ij,ij->i", offset_mm, offset_mm)
    return np.asarray(squared_distance <= max((finding.size_mm / 2) ** 2, squared_distance.min()))


def build_attention_map(
    prediction: Prediction, source: SourceSeries, **series_attributes: Any
) -> hd.pm.ParametricMap:
    """Return the attention as an integer Parametric Map, since few viewers display floats."""
    attention = resample_map_to_source(prediction.attention, prediction.study).array
    mapping = hd.pm.RealWorldValueMapping(
        "ATTENTION",
        "Attention, 1 where the model attended most",
        codes.UCUM.NoUnits,
        (0, _MAX_STORED_ATTENTION),
        slope=1 / _MAX_STORED_ATTENTION,
        intercept=0,
        quantity_definition=codes.DCM.Saliency,
    )
    return hd.pm.ParametricMap(
        **source.build_frame_arguments((attention * _MAX_STORED_ATTENTION + 0.5).astype(np.uint16)),
        contains_recognizable_visual_features=False,
        real_world_value_mappings=[mapping],
        voi_lut_transformations=[
            hd.VOILUTTransformation(_MAX_STORED_ATTENTION / 2, _MAX_STORED_ATTENTION)
        ],
        content_label="ATTENTION",
        **series_attributes,
    )
