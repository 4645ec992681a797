"""Detection maps made by altering lesion masks, for the tests and the benchmark."""

from collections import Counter

import numpy as np
from scipy import ndimage

from prostate_mil.image.geometry import Grid, Mask, Volume
from prostate_mil.image.io import read_mask, write_image

CONNECTIVITY = np.ones((3, 3, 3), bool)
ALTERATIONS = ("exact", "shifted", "dilated", "split", "missed")
GRID = Grid.from_steps((8, 40, 40), (-20, -20, 0), [(0, 0, 3), (0, 1, 0), (1, 0, 0)])


def alter_mask(mask, generator, alteration_counts):
    """Return a detection map with split, merged, missed and extra lesions, and count each kind."""
    components, lesion_count = ndimage.label(mask, CONNECTIVITY)
    foreground = np.zeros(mask.shape, bool)
    for label, box in enumerate(ndimage.find_objects(components), 1):
        alteration = generator.choice(ALTERATIONS)
        alteration_counts[str(alteration)] += 1
        lesion = components == label
        if alteration == "shifted":
            lesion = np.roll(lesion, generator.integers(-14, 15, 2), axis=(1, 2))
        elif alteration == "dilated":
            iterations = int(generator.integers(1, 20))
            slices = lesion[box[0]]
            slices[:] = ndimage.binary_dilation(slices, CONNECTIVITY[:1], iterations)
        elif alteration == "split":
            lesion[:, :, (box[2].start + box[2].stop) // 2] = False
        if alteration != "missed":
            foreground |= lesion
    if lesion_count > 1 and generator.random() < 0.6:
        alteration_counts["merged"] += 1
        ends = [np.argwhere(components == label)[0] for label in (1, 2)]
        foreground[tuple(np.linspace(*ends, 1000).round().astype(int).T)] = True
        foreground |= np.isin(components, (1, 2))
    for _ in range(generator.integers(0, 5)):
        alteration_counts["extra"] += 1
        start = (generator.uniform(0.25, 0.7, 3) * mask.shape).astype(int)
        size = generator.integers((1, 4, 4), (4, 20, 20))
        foreground[tuple(map(slice, start, start + size))] = True

    candidates, candidate_count = ndimage.label(foreground, CONNECTIVITY)
    overlaps = np.bincount(candidates[mask > 0], minlength=candidate_count + 1) > 0
    # Two decimals produce ties between studies.
    confidences = (generator.uniform(0.05, 0.7, candidate_count + 1) + 0.3 * overlaps).round(2)
    confidences[0] = 0
    return confidences.astype(np.float32)[candidates]


def write_altered_maps(mask_paths, directory, seed=0):
    """Write a results.csv, a labels.csv and one map per mask, and return the alteration counts."""
    generator, alteration_counts = np.random.default_rng(seed), Counter()
    results, labels = ["study_id,cspca_risk"], ["study_id,cspca"]
    for path in mask_paths:
        study_id, mask = path.name.removesuffix(".nii.gz"), read_mask(path)
        detection = alter_mask(mask.array, generator, alteration_counts)
        write_map(detection, mask.grid, directory / study_id / "detection.nii.gz")
        results.append(f"{study_id},{detection.max():.2f}")
        labels.append(f"{study_id},{int(mask.array.any())}")
    (directory / "results.csv").write_text("\n".join(results))
    (directory / "labels.csv").write_text("\n".join(labels))
    return alteration_counts


def write_map(array, grid, path):
    """Write `array` as a float32 image, creating the directory of `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    write_image(Volume(array, grid), path)


def write_mask(array, grid, path):
    """Write `array` as a uint8 image, creating the directory of `path`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    write_image(Mask(array.astype(np.uint8), grid), path)


def draw_boxes(*boxes):
    """Return an array on `GRID` that holds each (index expression, value) of `boxes`."""
    array = np.zeros(GRID.shape, np.float32)
    for box, value in boxes:
        array[box] = value
    return array
