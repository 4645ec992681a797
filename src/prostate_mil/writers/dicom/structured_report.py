"""The result as a TID 1500 measurement report that references the segmentation."""

from typing import Any

import highdicom as hd
import numpy as np
from highdicom import sr
from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code
from pydicom.uid import generate_uid

from prostate_mil.inference.result import Lesion, Region, Result
from prostate_mil.reports import formatting
from prostate_mil.writers.dicom import concepts
from prostate_mil.writers.dicom.concepts import create_private_code
from prostate_mil.writers.dicom.overlays import format_region_label
from prostate_mil.writers.dicom.source import SourceSeries

_VOLUME_UNIT = Code("mL", "UCUM", "milliliter")
_PSA_DENSITY_UNIT = Code("ng/mL2", "UCUM", "ng/mL2")
_LATERALITY_CODES = {"left": codes.SCT.Left, "right": codes.SCT.Right}
_PIRADS_CODES = {
    2: Code("RID50290", "RADLEX", "PI-RADS 2 - Low"),
    3: Code("RID50291", "RADLEX", "PI-RADS 3 - Intermediate"),
    4: Code("RID50292", "RADLEX", "PI-RADS 4 - High"),
    5: Code("RID50293", "RADLEX", "PI-RADS 5 - Very high"),
}


def build_structured_report(
    result: Result,
    source: SourceSeries,
    segmentation: hd.seg.Segmentation,
    **series_attributes: Any,
) -> sr.Comprehensive3DSR:
    """Return a report with one measurement group for the gland and one for each region."""
    model_id = result.provenance.model_id
    device = sr.DeviceObserverIdentifyingAttributes(
        generate_uid(entropy_srcs=[concepts.MANUFACTURER, model_id]),
        concepts.MANUFACTURER,
        model_name=model_id,
    )
    report = sr.MeasurementReport(
        sr.ObservationContext(observer_device_context=sr.ObserverContext(codes.DCM.Device, device)),
        codes.SCT.MultiparametricMRIOfProstate,
        [
            _build_gland_group(result),
            *(_build_finding_group(finding, source, segmentation) for finding in result.regions),
        ],
        title=codes.DCM.ImagingMeasurementReport,
    )
    comments = sr.ContainerContentItem(
        Code("C0034375", "UMLS", "Qualitative Evaluations"), relationship_type="CONTAINS"
    )
    comments.ContentSequence = sr.ContentSequence(
        [
            sr.TextContentItem(codes.DCM.Comment, text, "CONTAINS")
            for text in (result.model_caveat, *formatting.format_warnings(result))
        ]
    )
    report[0].ContentSequence.append(comments)
    return sr.Comprehensive3DSR(
        [*source.images, segmentation], report, is_complete=True, **series_attributes
    )


def _build_gland_group(result: Result) -> sr.MeasurementsAndQualitativeEvaluations:
    unitless = codes.UCUM.NoUnits
    measurements = [
        (
            create_private_code("RISK", "Risk of clinically significant prostate cancer"),
            result.cspca_risk,
            unitless,
        ),
        (
            create_private_code("RISK-CLINICAL", "Risk with PSA density and age"),
            result.cspca_risk_clinical,
            unitless,
        ),
        *(
            (
                create_private_code(f"P-PIRADS-{grade}", f"Probability of PI-RADS {grade}"),
                probability,
                unitless,
            )
            for grade, probability in formatting.get_grade_probabilities(result).items()
        ),
        (codes.SCT.Volume, result.gland_ml, _VOLUME_UNIT),
        (Code("15325-4", "LN", "PSA density"), result.psa_density, _PSA_DENSITY_UNIT),
    ]
    grade_name, grades = create_private_code("PIRADS", "Predicted PI-RADS"), None
    if result.pirads:
        grades = [sr.QualitativeEvaluation(grade_name, _PIRADS_CODES[result.pirads])]
    return sr.MeasurementsAndQualitativeEvaluations(
        sr.TrackingIdentifier(hd.UID(), "Whole gland"),
        finding_sites=[sr.FindingSite(codes.SCT.Prostate)],
        measurements=[
            sr.Measurement(name, value, unit)
            for name, value, unit in measurements
            if value is not None
        ],
        qualitative_evaluations=grades,
    )


def _build_finding_group(
    finding: Region, source: SourceSeries, segmentation: hd.seg.Segmentation
) -> sr.VolumetricROIMeasurementsAndQualitativeEvaluations:
    label = format_region_label(finding)
    (segment,) = (item for item in segmentation.SegmentSequence if item.SegmentLabel == label)
    t2_header, unitless = source.images[0], codes.UCUM.NoUnits
    if isinstance(finding, Lesion):
        finding_type = concepts.LESION_CODE
        confidence_name = create_private_code("CONFIDENCE", "Detection confidence")
        measurements = [
            sr.Measurement(confidence_name, finding.confidence, unitless),
            sr.Measurement(codes.SCT.Volume, finding.volume_ml, _VOLUME_UNIT),
        ]
    else:
        finding_type = concepts.REGION_CODE
        share_name = create_private_code("SHARE", "Share of attention")
        measurements = [sr.Measurement(share_name, finding.attention_share, unitless)]
    group = sr.VolumetricROIMeasurementsAndQualitativeEvaluations(
        sr.TrackingIdentifier(segment.TrackingUID, label),
        referenced_segment=sr.ReferencedSegment(
            segmentation.SOPClassUID,
            segmentation.SOPInstanceUID,
            segment.SegmentNumber,
            source_series=sr.SourceSeriesForSegmentation(t2_header.SeriesInstanceUID),
        ),
        finding_type=finding_type,
        finding_sites=[
            sr.FindingSite(concepts.ZONE_CODES[finding.zone], _LATERALITY_CODES.get(finding.side))
        ],
        measurements=[
            *measurements,
            sr.Measurement(codes.SCT.Diameter, finding.size_mm, codes.UCUM.Millimeter),
            sr.Measurement(
                codes.DCM.ApparentDiffusionCoefficient,
                finding.mean_adc,
                codes.UCUM.SquareMicrometerPerSecond,
                derivation=codes.SCT.Mean,
            ),
        ],
    )
    position = sr.Scoord3DContentItem(
        create_private_code("POSITION", "Position"),
        "POINT",
        np.array([finding.position_lps_mm]),
        t2_header.FrameOfReferenceUID,
        relationship_type="CONTAINS",
    )
    group[0].ContentSequence.append(position)
    return group
