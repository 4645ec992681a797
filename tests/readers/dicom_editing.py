"""Conversion of a real or synthetic Siemens study to other vendors' and archives' encodings.

Each function in `FORMS` takes a list of datasets, may mutate them, and returns a list.
Saving that list with `save_datasets` gives the same study in another encoding.
"""

import random
import struct
from functools import partial
from itertools import groupby
from pathlib import Path
from tempfile import TemporaryDirectory

import gdcm
import numpy as np
import pydicom
from pydicom import Dataset, uid

SIEMENS_B_VALUE_TAG = 0x0019100C


def read_datasets(directory):
    return [pydicom.dcmread(path) for path in sorted(directory.rglob("*")) if path.is_file()]


def save_datasets(images, directory):
    """Save `images` in `directory` under random names without extension, and return `directory`."""
    directory.mkdir(parents=True, exist_ok=True)
    rng = random.Random(len(list(directory.iterdir())))
    for image in images:
        image.save_as(directory / f"{rng.getrandbits(64):016x}", enforce_file_format=True)
    return directory


def is_adc(image):
    return "ADC" in image.ImageType


def pop_b_value(image):
    """Remove every Siemens tag that encodes the b-value, and return the b-value."""
    b = float(image[SIEMENS_B_VALUE_TAG].value) if SIEMENS_B_VALUE_TAG in image else None
    image.remove_private_tags()
    image.pop("SequenceName", None)
    return b


def convert_to_ge(images):
    """Store b only in the private tag, offset by 10^9, and mark ADC only in the description."""
    for image in images:
        b = pop_b_value(image)
        image.Manufacturer = "GE MEDICAL SYSTEMS"
        block = image.private_block(0x0043, "GEMS_PARM_01", create=True)
        block.add_new(0x39, "IS", [1500 if b is None else 10**9 + int(b), 8, 0, 0])
        if is_adc(image):
            image.ImageType = ["DERIVED", "SECONDARY", "PROCESSED"]
            image.SeriesDescription = "Apparent Diffusion Coefficient (mm2/s)"
        else:
            image.ImageType = ["ORIGINAL", "PRIMARY", "OTHER"]
    return images


def convert_to_philips(images):
    """Give every image a b-value, store ADC in 1e-3 mm2/s, and vary the slope between slices."""
    for index, image in enumerate(images):
        b = pop_b_value(image)
        image.Manufacturer = "Philips Medical Systems"
        image.ScanningSequence = "SE"
        block = image.private_block(0x2001, "Philips Imaging DD 001", create=True)
        block.add_new(0x03, "FL", 0 if b is None else b or 0.002)
        gain = 1 + index % 2
        image.PixelData = (image.pixel_array * gain + 10).astype("<u2").tobytes()
        image.BitsStored, image.HighBit = 16, 15
        slope = (1e-3 if is_adc(image) else 1) / gain
        image.RescaleSlope, image.RescaleIntercept = f"{slope:g}", f"{-10 * slope:g}"
        image.ImageType = ["ORIGINAL", "PRIMARY", "ADC_UNSPECIFIED" if is_adc(image) else "M_SE"]
        image.InstanceNumber = len(images) - index
    return convert_to_implicit_vr(images)


def convert_to_canon(images):
    for image in images:
        image.Manufacturer = "CANON_MEC"
        if b := pop_b_value(image):
            image.DiffusionBValue = b
    return images


def move_b_value_to_csa(images):
    for image in images:
        if (b := pop_b_value(image)) is not None:
            text = f"{b:g}".encode().ljust(8) + b"\0"
            entry = struct.pack("<64si4s3i", b"B_value", 1, b"IS", 6, 1, 77)
            item = struct.pack("<4i", len(text), len(text), 77, len(text)) + text.ljust(12, b"\0")
            header = b"SV10\4\3\2\1" + struct.pack("<2I", 1, 77) + entry + item
            block = image.private_block(0x0029, "SIEMENS CSA HEADER", create=True)
            block.add_new(0x10, "OB", header)
    return images


def convert_to_implicit_vr(images):
    for image in images:
        image.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    return images


def convert_to_enhanced(images):
    """Return one multi-frame dataset per series, with its frames in reverse order."""
    by_series = groupby(sorted(images, key=_get_series_uid), key=_get_series_uid)
    return [_build_multiframe(list(series)[::-1]) for _, series in by_series]


def compress_images(syntax, images):
    results = []
    for image in images:
        # OpenJPEG's encoder needs at least 32 pixels per side, and pydicom has no JPEG encoder.
        if syntax == uid.JPEGLosslessSV1 or (syntax == uid.JPEG2000Lossless and image.Rows < 32):
            results.append(_compress_with_gdcm(image, syntax))
        else:
            image.compress(syntax, generate_instance_uid=False)
            results.append(image)
    return results


FORMS = {
    "ge": convert_to_ge,
    "philips": convert_to_philips,
    "canon": convert_to_canon,
    "siemens-csa": move_b_value_to_csa,
    "implicit-vr": convert_to_implicit_vr,
    "enhanced": convert_to_enhanced,
    "jpeg-lossless": partial(compress_images, uid.JPEGLosslessSV1),
    "jpeg-ls": partial(compress_images, uid.JPEGLSLossless),
    "jpeg-2000": partial(compress_images, uid.JPEG2000Lossless),
}


def _get_series_uid(image):
    return image.SeriesInstanceUID


def _build_sequence(**values):
    item = Dataset()
    item.update(values)
    return [item]


def _build_multiframe(frames):
    pixels = np.stack([frame.pixel_array for frame in frames])
    groups = []
    for frame in frames:
        (group,) = _build_sequence(
            PlanePositionSequence=_build_sequence(ImagePositionPatient=frame.ImagePositionPatient),
            MREchoSequence=_build_sequence(EffectiveEchoTime=float(frame.EchoTime)),
            MRImageFrameTypeSequence=_build_sequence(FrameType=frame.ImageType[:4]),
            FrameContentSequence=_build_sequence(
                FrameAcquisitionDateTime=frame.StudyDate + frame.AcquisitionTime
            ),
        )
        if (b := pop_b_value(frame)) is not None and not is_adc(frame):
            group.MRDiffusionSequence = _build_sequence(DiffusionBValue=b)
        groups.append(group)
    image = frames[0]
    image.SharedFunctionalGroupsSequence = _build_sequence(
        PlaneOrientationSequence=_build_sequence(
            ImageOrientationPatient=image.ImageOrientationPatient
        ),
        PixelMeasuresSequence=_build_sequence(
            PixelSpacing=image.PixelSpacing, SliceThickness=image.SliceThickness
        ),
        MRTimingAndRelatedParametersSequence=_build_sequence(RepetitionTime=image.RepetitionTime),
    )
    image.EchoPlanarPulseSequence = "YES" if image.ScanningSequence == "EP" else "NO"
    del image.ImagePositionPatient, image.ImageOrientationPatient, image.PixelSpacing
    del image.SliceThickness, image.EchoTime, image.RepetitionTime
    del image.ScanningSequence, image.AcquisitionTime
    image.SOPClassUID = image.file_meta.MediaStorageSOPClassUID = uid.EnhancedMRImageStorage
    image.PerFrameFunctionalGroupsSequence = groups
    image.NumberOfFrames = len(frames)
    image.PixelData = pixels.tobytes()
    return image


def _compress_with_gdcm(image, syntax):
    """Copy only the pixel data from GDCM's output, because GDCM rewrites the geometry."""
    with TemporaryDirectory() as directory:
        path = Path(directory) / "image.dcm"
        image.save_as(path, enforce_file_format=True)
        reader = gdcm.ImageReader()
        reader.SetFileName(str(path))
        assert reader.Read()
        change = gdcm.ImageChangeTransferSyntax()
        change.SetTransferSyntax(gdcm.TransferSyntax(gdcm.TransferSyntax.GetTSType(str(syntax))))
        change.SetInput(reader.GetImage())
        assert change.Change()
        writer = gdcm.ImageWriter()
        writer.SetFileName(str(path))
        writer.SetFile(reader.GetFile())
        writer.SetImage(change.GetOutput())
        assert writer.Write()
        result = pydicom.dcmread(path)
    assert result.file_meta.TransferSyntaxUID == syntax
    image["PixelData"] = result["PixelData"]
    image.file_meta.TransferSyntaxUID = syntax
    return image
