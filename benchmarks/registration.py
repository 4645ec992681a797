"""Accuracy and speed of the diffusion's registration, and error rates of the anatomy checks."""

import time
from dataclasses import dataclass, replace

import numpy as np

from prostate_mil.data.prepared import PERIPHERAL_ZONE, TRANSITION_ZONE
from prostate_mil.errors import StudyError
from prostate_mil.image.geometry import Grid, Mask, Volume
from prostate_mil.image.io import read_mask, read_volume
from prostate_mil.image.resampling import resample_mask, resample_volume
from prostate_mil.preprocessing.alignment import align_diffusion, check_unregistered
from prostate_mil.preprocessing.anatomy import check_orientation, check_supplied_mask
from prostate_mil.preprocessing.study import DEFAULT_SEGMENTER_PATH
from prostate_mil.readers.discovery import find_studies
from prostate_mil.segmentation.segmenter import Segmenter
from prostate_mil.simulation.patient import make_phantom

MAX_ADDED_SHIFT_MM = 15
RECOVERY_TOLERANCE_MM = 1.5
PHANTOM_COUNT = 60


@dataclass(frozen=True)
class Sample:
    name: str
    t2: Volume
    adc: Volume | None
    dwi: Volume | None
    gland: Mask | None
    """The segmenter's mask, or None where it finds no gland."""
    reference: Mask | None
    """The dataset's own mask."""

    def align_diffusion(self):
        return align_diffusion(self.t2, self.adc, self.dwi, self.gland)


def call_or_none(function, *arguments):
    """Return the result of `function`, or None if it raises StudyError."""
    try:
        return function(*arguments)
    except StudyError:
        return None


def is_rejected(function, *arguments):
    try:
        function(*arguments)
    except StudyError:
        return True
    return False


def crop_mask(mask):
    return mask.crop_to_labels().reorient_to_lps()


def translate_image(image, offset_lps_mm):
    grid = image.grid
    origin = grid.origin_lps_mm + offset_lps_mm
    return type(image)(image.array, Grid.from_steps(grid.shape, origin, grid.steps_mm))


def flip_voxels(image, axis):
    image = image.reorient_to_lps()
    return type(image)(np.flip(image.array, axis).copy(), image.grid)


def get_centroid(mask, label=None):
    selected = mask.array if label is None else mask.array == label
    return mask.grid.to_lps(np.argwhere(selected).mean(axis=0))


def load_datasets(data_directory, segmenter):
    """Return lists of samples by the name of their dataset."""

    def create_sample(name, t2, adc, dwi, mask_path):
        gland = call_or_none(segmenter, t2)
        reference = resample_mask(read_mask(mask_path), t2.grid) if mask_path.exists() else None
        masks = (mask and crop_mask(mask) for mask in (gland, reference))
        return Sample(name, t2, adc, dwi, *masks)

    def load_directory(directory, mask_directory_name, t2_suffix, *diffusion_suffixes):
        samples = []
        for path in sorted((data_directory / directory / "images").glob(f"*{t2_suffix}")):
            name = path.name.removesuffix(t2_suffix)
            volumes = [read_volume(path.with_name(name + suffix)) for suffix in diffusion_suffixes]
            adc, dwi, *_ = *volumes, None, None
            mask_path = data_directory / directory / mask_directory_name / f"{name}.nii.gz"
            samples.append(create_sample(name, read_volume(path), adc, dwi, mask_path))
        return samples

    dicom, phantoms = [], []
    for source in find_studies(data_directory / "prostatex" / "dicom"):
        study, name = source.load(), source.info.patient_id
        mask_path = data_directory / "prostatex" / "zones" / f"{name}.nii.gz"
        dicom.append(create_sample(name, study.t2, study.adc, study.dwi, mask_path))
    for index in range(PHANTOM_COUNT):
        phantom = make_phantom(index)
        study, zones = phantom.study, crop_mask(phantom.zones)
        phantoms.append(Sample(f"phantom {index}", study.t2, study.adc, study.dwi, zones, zones))
    return {
        "cohort": load_directory("prostatex-cohort", "zones", "_t2.nii.gz", "_adc.nii.gz"),
        "PI-CAI": load_directory("picai/sample", "gland", "_t2w.mha", "_adc.mha", "_hbv.mha"),
        "DICOM": dicom,
        "phantoms": phantoms,
        "NCI-ISBI": load_directory("gland/nci-isbi", "masks", ".nii.gz"),
        "PROMISE12": load_directory("gland/promise12", "masks", ".nii.gz"),
    }


def print_table(rows):
    """Print dictionaries with the same keys as a Markdown table."""
    print(f"\n| {' | '.join(rows[0])} |\n{'|---' * len(rows[0])}|")
    for row in rows:
        print(f"| {' | '.join(row.values())} |", flush=True)


def format_count(flags):
    flags = list(flags)
    return f"{sum(flags)}/{len(flags)}" if flags else "-"


def measure_registration(name, samples):
    rng = np.random.default_rng(0)
    alignments = [call_or_none(sample.align_diffusion) for sample in samples]
    recovered, swapped, shifted = [], [], []
    for sample, other, alignment in zip(samples, np.roll(samples, 1), alignments, strict=True):
        sample = replace(sample, dwi=None)
        direction = rng.normal(size=3)
        direction /= np.linalg.norm(direction)
        results = [
            call_or_none(replace(sample, adc=translate_image(sample.adc, offset)).align_diffusion)
            for offset in (MAX_ADDED_SHIFT_MM * direction, 10 * direction)
        ]
        error_mm = np.inf
        if alignment and results[0]:
            expected = alignment.shift_lps_mm - MAX_ADDED_SHIFT_MM * direction
            error_mm = np.linalg.norm(results[0].shift_lps_mm - expected)
        recovered.append(error_mm <= RECOVERY_TOLERANCE_MM)
        shifted.append(results[1] is None or is_rejected(check_unregistered, results[1]))
        adc = translate_image(other.adc, get_centroid(sample.gland) - get_centroid(other.gland))
        swapped.append(is_rejected(replace(sample, adc=adc).align_diffusion))
    accepted = [alignment for alignment in alignments if alignment]
    correlations, shifts = zip(*((a.correlation, a.shift_mm) for a in accepted), strict=True)
    unregistered = [call_or_none(check_unregistered, alignment) for alignment in accepted]
    return {
        "Studies": name,
        "accepted": f"{len(accepted)}/{len(samples)}",
        "correlation: median, minimum": f"{np.median(correlations):.2f}, {min(correlations):.2f}",
        "shift in mm: median, maximum": f"{np.median(shifts):.1f}, {max(shifts):.1f}",
        f"{MAX_ADDED_SHIFT_MM} mm recovered": format_count(recovered),
        "swapped rejected": format_count(swapped),
        "unregistered: warned": format_count(map(bool, unregistered)),
        "rejected": format_count(warnings is None for warnings in unregistered),
        "rejected with 10 mm added": format_count(shifted),
    }


def measure_outline_distances(name, samples, cohort_directory):
    """Measure the distance between the centroids of each finding's T2 and ADC outlines."""
    distances = []
    for sample in samples:
        paths = [
            cohort_directory / f"findings-{m}" / f"{sample.name}.nii.gz" for m in ("t2", "adc")
        ]
        if not all(path.exists() for path in paths):
            continue
        on_t2, on_adc = map(read_mask, paths)
        alignment = call_or_none(sample.align_diffusion)
        for label in np.intersect1d(on_t2.array, on_adc.array)[1:]:
            position = get_centroid(on_t2, label)
            offsets = [get_centroid(on_adc, label) - position] * 3
            if alignment:
                offsets[1] = offsets[0] + alignment.shift_lps_mm
                offsets[2] = offsets[1] - alignment.distortion.get_displacements([position])[0]
            distances.append(np.linalg.norm(offsets, axis=1))
    columns = ("by headers", "translated", "also undistorted")
    means = (f"{mean:.2f}" for mean in np.mean(distances, axis=0))
    row = {"T2 to ADC outline, mean mm": name, "findings": str(len(distances))}
    return row | dict(zip(columns, means, strict=True))


def measure_diffusion_faults(name, samples):
    faults = {
        "mirrored left to right": lambda volume: flip_voxels(volume, 2),
        "front to back": lambda volume: flip_voxels(volume, 1),
        "displaced 10 mm": lambda volume: translate_image(volume, (0, 10, 0)),
    }
    row = {"Rejected": name}
    for modality in ("adc", "dwi"):
        for fault, transform in faults.items():
            row[f"{modality.upper()} {fault}"] = format_count(
                is_rejected(
                    replace(s, **{modality: transform(getattr(s, modality))}).align_diffusion
                )
                for s in samples
                if s.dwi or (modality == "adc" and "displaced" not in fault)
            )
    return row


def measure_orientation(name, samples, segmenter):
    def check_flipped(sample):
        t2 = flip_voxels(sample.t2, 1)
        gland = call_or_none(segmenter, t2)
        # Flipping the copy again gives the sample's own T2, whose mask is known.
        check_orientation(t2, gland and crop_mask(gland), sample.gland and (lambda _: sample.gland))

    with_mask = [sample for sample in samples if sample.reference]
    return {
        "Orientation rejected": name,
        "true, segmenter": format_count(
            is_rejected(check_orientation, s.t2, s.gland, segmenter) for s in samples
        ),
        "true, own mask": format_count(
            is_rejected(check_orientation, s.t2, s.reference) for s in with_mask
        ),
        "flipped, segmenter": format_count(
            is_rejected(check_flipped, s) for s in samples if name != "phantoms"
        ),
        "flipped, own mask": format_count(
            is_rejected(
                check_orientation,
                flip_voxels(s.t2, 1),
                crop_mask(flip_voxels(resample_mask(s.reference, s.t2.grid), 1)),
            )
            for s in with_mask
        ),
    }


def create_mask_variants(mask):
    """Return `mask` and incorrect versions of it, by name. Zones are None for a binary mask."""
    slab, middle = np.zeros_like(mask.array), len(mask.array) // 2
    slab[middle - 1 : middle + 2] = mask.array[middle - 1 : middle + 2]
    has_zones = mask.array.max() == TRANSITION_ZONE
    zones = {"peripheral zone": PERIPHERAL_ZONE, "transition zone": TRANSITION_ZONE}
    return {
        "correct": mask,
        "30 mm left": translate_image(mask, (30, 0, 0)),
        "30 mm posterior": translate_image(mask, (0, 30, 0)),
        "3 slices": crop_mask(Mask(slab, mask.grid)),
    } | {
        name: crop_mask(Mask(mask.array == label, mask.grid)) if has_zones else None
        for name, label in zones.items()
    }


def measure_supplied_masks(samples, is_segmenter_working):
    results, segmented = {}, []
    for sample in samples:
        calls = []

        def segment_gland(t2, gland=sample.gland, calls=calls):
            calls.append(t2)
            if gland is None or not is_segmenter_working:
                raise StudyError("no gland")
            return gland

        for variant, mask in create_mask_variants(sample.reference).items():
            if mask:
                rejected = is_rejected(check_supplied_mask, sample.t2, mask, segment_gland)
                results.setdefault(variant, []).append(rejected)
            if variant == "correct":
                segmented.append(bool(calls))
    return {
        "Masks rejected": "segmenter works" if is_segmenter_working else "segmenter fails",
        **{variant: format_count(flags) for variant, flags in results.items()},
        "correct ones segmented": format_count(segmented),
    }


def upsample_sample(sample, t2_size, diffusion_size):
    def resize_volume(volume, size):
        return resample_volume(volume, volume.grid.resize_to_shape((len(volume.array), size, size)))

    t2 = resize_volume(sample.t2, t2_size)
    adc, dwi = (resize_volume(volume, diffusion_size) for volume in (sample.adc, sample.dwi))
    return replace(
        sample, t2=t2, adc=adc, dwi=dwi, gland=crop_mask(resample_mask(sample.gland, t2.grid))
    )


def measure_speed(name, samples):
    """Measure the CPU time of all threads, as the best of three runs of each study."""
    seconds = []
    for sample in samples:
        runs = []
        for _ in range(3):
            times = [time.process_time()]
            alignment = call_or_none(sample.align_diffusion)
            times.append(time.process_time())
            for volume in filter(None, (sample.adc, sample.dwi) if alignment else ()):
                alignment.apply(volume)
            times.append(time.process_time())
            check_orientation(sample.t2, sample.gland)
            runs.append(np.diff([*times, time.process_time()]))
        seconds.append(np.min(runs, axis=0))
    steps = ("align_diffusion", "apply", "check_orientation")
    return {"CPU seconds: median, maximum": name} | {
        step: f"{np.median(values):.3f}, {max(values):.3f}"
        for step, values in zip(steps, np.transpose(seconds), strict=True)
    }


def main(inputs):
    data_directory = inputs.prostatex.parent
    segmenter = Segmenter.from_file(DEFAULT_SEGMENTER_PATH)
    datasets = load_datasets(data_directory, segmenter)
    with_adc = {
        name: [sample for sample in samples if sample.gland]
        for name, samples in datasets.items()
        if samples[0].adc
    }
    cohorts = {
        "cohort": with_adc["cohort"],
        "cohort, readers' zones": [
            replace(sample, gland=sample.reference)
            for sample in datasets["cohort"]
            if sample.reference
        ],
    }
    print_table([measure_registration(*item) for item in (cohorts | with_adc).items()])
    cohort_directory = data_directory / "prostatex-cohort"
    print_table([measure_outline_distances(*item, cohort_directory) for item in cohorts.items()])
    print_table([measure_diffusion_faults(*item) for item in with_adc.items()])
    large = (upsample_sample(sample, 1024, 256) for sample in with_adc["DICOM"])
    timed = with_adc | {"DICOM at 1,024 and 256 pixels": large}
    print_table([measure_speed(*item) for item in timed.items()])
    real = [s for name in datasets if name != "phantoms" for s in datasets[name] if s.reference]
    print_table([measure_supplied_masks(real, is_working) for is_working in (True, False)])
    print_table([measure_orientation(*item, segmenter) for item in datasets.items()])
