"""Small synthetic Siemens series, whose geometry and signal are known analytically."""

import numpy as np
from pydicom import Dataset, FileMetaDataset
from pydicom.uid import ExplicitVRLittleEndian, MRImageStorage, generate_uid
from pydicom.valuerep import DSfloat

TILT = np.radians(20)
ORIENTATIONS = {
    "axial": [1, 0, 0, 0, np.cos(TILT), -np.sin(TILT)],
    "sagittal": [0, 1, 0, 0, 0, -1],
    "coronal": [1, 0, 0, 0, 0, -1],
}
CENTER_LPS_MM = np.array([5.0, -10.0, 30.0])
DEFAULT_SLICE_COUNT = 6
PATIENT_NAME, BIRTH_DATE = "Quixote^Alonso", "19470929"


def compute_t2_signal(position_lps_mm):
    return 1000 + (position_lps_mm - CENTER_LPS_MM) @ [7, 11, 13]


def compute_adc(position_lps_mm):
    """Return the ADC in 1e-6 mm2/s."""
    return 1200 + (position_lps_mm - CENTER_LPS_MM) @ [9, -6, 4]


def compute_dwi_signal(position_lps_mm, b):
    return 20_000 * np.exp(-b * 1e-6 * compute_adc(position_lps_mm))


def evaluate_on_grid(compute_signal, grid, *arguments):
    """Evaluate `compute_signal` at each voxel of `grid`."""
    return compute_signal(grid.to_lps(np.moveaxis(np.indices(grid.shape), 0, -1)), *arguments)


def create_series(
    series_number,
    compute_signal,
    view="axial",
    slices=DEFAULT_SLICE_COUNT,
    pixel_mm=0.8,
    step_mm=3.0,
    **tags,
):
    """Create series `series_number`, by default acquired that many minutes after 10:00."""
    center = tags.pop("center_lps_mm", CENTER_LPS_MM)
    along_row, along_column = np.reshape(ORIENTATIONS[view], (2, 3))
    normal = np.cross(along_row, along_column)
    steps = np.array([normal * step_mm, along_column * pixel_mm, along_row * pixel_mm * 1.25])
    shape = (slices, tags.pop("Rows", 12), 10)
    positions = center + (np.moveaxis(np.indices(shape), 0, -1) - np.divide(shape, 2)) @ steps
    shared = {
        "SOPClassUID": MRImageStorage,
        "Modality": "MR",
        "Manufacturer": "SIEMENS",
        "PatientName": PATIENT_NAME,
        "PatientBirthDate": BIRTH_DATE,
        "PatientID": "P007",
        "AccessionNumber": "000123",
        "StudyDate": "20240331",
        "StudyInstanceUID": "2.25.1",
        "FrameOfReferenceUID": "2.25.2",
        "SeriesInstanceUID": generate_uid(),
        "SeriesNumber": series_number,
        "AcquisitionTime": f"10{series_number % 60:02d}00",
        "ImageOrientationPatient": _format_decimals(ORIENTATIONS[view]),
        "PixelSpacing": _format_decimals([pixel_mm, pixel_mm * 1.25]),
        "SliceThickness": step_mm,
        "Rows": shape[1],
        "Columns": shape[2],
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "BitsAllocated": 16,
        "BitsStored": 16,
        "HighBit": 15,
        "PixelRepresentation": 0,
        **tags,
    }
    images = []
    for index, slice_positions in enumerate(positions):
        image = Dataset()
        image.update({key: value for key, value in shared.items() if value is not None})
        image.SOPInstanceUID = generate_uid()
        image.InstanceNumber = index + 1
        image.ImagePositionPatient = _format_decimals(slice_positions[0, 0])
        image.PixelData = np.rint(compute_signal(slice_positions)).astype("<u2").tobytes()
        image.file_meta = FileMetaDataset()
        image.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        images.append(image)
    return images


def create_t2(series_number=3, **tags):
    defaults = {
        "ImageType": ["ORIGINAL", "PRIMARY", "M", "DIS2D"],
        "ScanningSequence": "SE",
        "MRAcquisitionType": "2D",
        "EchoTime": 104,
        "RepetitionTime": 5600,
        "EchoTrainLength": 25,
    }
    return create_series(series_number, compute_t2_signal, **defaults | tags)


def create_contrast(series_number):
    return create_t2(
        series_number, ScanningSequence="GR", EchoTime=1.4, RepetitionTime=36, slices=2
    )


def create_dwi(series_number=5, b_values=(50, 400, 800), **tags):
    uid = generate_uid()
    images = [
        image
        for b in b_values
        for image in _create_diffusion_series(
            series_number,
            lambda position, b=b: compute_dwi_signal(position, b),
            b,
            "TRACEW",
            SeriesInstanceUID=uid,
            **tags,
        )
    ]
    for index, image in enumerate(images):
        image.InstanceNumber = index + 1
    return images


def create_adc(series_number=6, image_type="ADC", **tags):
    return _create_diffusion_series(
        series_number, compute_adc, 800, image_type, **{"SequenceName": "*ep_b50_800"} | tags
    )


def create_calculated_dwi(series_number=7, b=1400, **tags):
    return create_dwi(series_number, [b], SequenceName="*ep_b50_800", **tags)


def create_study(**tags):
    """Create T2 as series 3, DWI as 5, ADC as 6, and a calculated b = 1400 image as 7."""
    return (
        create_t2(**tags) + create_dwi(**tags) + create_adc(**tags) + create_calculated_dwi(**tags)
    )


def _create_diffusion_series(series_number, compute_signal, b, image_type, **tags):
    defaults = {
        "ImageType": ["DERIVED", "PRIMARY", "DIFFUSION", image_type],
        "ScanningSequence": "EP",
        "EchoTime": 63,
        "RepetitionTime": 2700,
        "pixel_mm": 2.0,
    }
    images = create_series(series_number, compute_signal, **defaults | tags)
    for image in images:
        image.private_block(0x0019, "SIEMENS MR HEADER", create=True).add_new(0x0C, "IS", b)
    return images


def _format_decimals(values):
    return [DSfloat(float(value), auto_format=True) for value in values]
