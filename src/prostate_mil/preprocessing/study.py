"""Preprocessing of one study: segmentation, quality control and the recipe."""

import hashlib
from functools import partial
from pathlib import Path

from prostate_mil.data.prepared import GlandVolumes, PreparedStudy, PreparedStudyMetadata
from prostate_mil.data.quantization import quantize_heatmap
from prostate_mil.data.recipe import PublishedRecipe, Recipe
from prostate_mil.data.study import Study
from prostate_mil.errors import StudyError
from prostate_mil.image.geometry import Mask, Volume
from prostate_mil.preprocessing import anatomy, quality_control, standard
from prostate_mil.preprocessing.display_images import create_display_images
from prostate_mil.preprocessing.published import recipe as published
from prostate_mil.segmentation.masks import normalize_mask

DEFAULT_SEGMENTER_PATH = Path(__file__).parents[1] / "segmentation" / "segmenter.safetensors"

_UNSCORED_FRACTION_WARNING = 0.1


def prepare_study(
    study: Study, recipe: Recipe, mask: Mask | None = None, segmenter: Path = DEFAULT_SEGMENTER_PATH
) -> PreparedStudy:
    """Convert `study` to network input.

    Args:
        study: The source images.
        recipe: The preprocessing parameters.
        mask: A gland or zone mask on any grid. If None, the gland is segmented automatically.
        segmenter: The path of the segmenter weights, used if `mask` is None or looks atypical.

    Raises:
        StudyError: If no gland is found, or the study fails quality control.
    """
    study = quality_control.validate_images(study, recipe)
    digest = compute_t2_digest(study.t2)
    gland, warnings = _find_gland(quality_control.replace_non_finite(study.t2), mask, segmenter)
    study, shift_mm, median_adc, quality_warnings = quality_control.validate_study(
        study, gland, recipe
    )
    warnings += quality_warnings
    if isinstance(recipe, PublishedRecipe):
        voxels, heatmap, gland_on_grid = published.preprocess_published(study, gland, recipe)
        region = gland_on_grid
    else:
        voxels, heatmap, gland_on_grid, region = standard.preprocess_standard(study, gland, recipe)
    unscored_fraction = 1 - gland_on_grid.get_volume_ml() / gland.get_volume_ml()
    if unscored_fraction > _UNSCORED_FRACTION_WARNING:
        warnings.append(
            f"the {recipe.name} recipe leaves {unscored_fraction:.0%} of the gland unscored"
        )
    metadata = PreparedStudyMetadata(
        info=study.info,
        recipe=recipe,
        volumes=GlandVolumes.from_mask(gland),
        gland_source="segmenter" if mask is None else "supplied",
        warnings=tuple(warnings),
        t2_digest=digest,
        diffusion_shift_mm=round(shift_mm, 1),
        median_adc=round(median_adc),
        t2_slice_mm=round(float(gland.grid.spacing_mm[0]), 2),
        t2_pixel_mm=round(float(gland.grid.spacing_mm[1]), 2),
    )
    # Quantize as a cohort does, so that a stored study scores the same as its source images.
    quantized, step = quantize_heatmap(heatmap.array)
    heatmap = Volume(quantized * step, heatmap.grid)
    return PreparedStudy(
        metadata, voxels, heatmap, gland_on_grid, region, create_display_images(study, gland)
    )


def compute_t2_digest(t2: Volume) -> str:
    """Return a SHA-256 prefix of the voxels of `t2`, used to detect duplicate studies."""
    return hashlib.sha256(t2.reorient_to_lps().array[:, ::4, ::4].tobytes()).hexdigest()[:16]


def _find_gland(t2: Volume, mask: Mask | None, segmenter: Path) -> tuple[Mask, list[str]]:
    """Return the validated gland, cropped and in LPS order, and the warnings about `mask`."""
    segment = partial(_segment_gland, weights_path=segmenter)
    warnings: list[str] = []
    if mask is None:
        try:
            gland = segment(t2)
        except StudyError:
            anatomy.check_orientation(t2, None, segment)  # A flipped scan is a more useful reason.
            raise
    else:
        gland, warnings = normalize_mask(mask, t2.grid)
    if not gland.array.any():
        raise StudyError("no plausible prostate was found in the T2.")
    gland = gland.crop_to_labels().reorient_to_lps()
    quality_control.validate_gland(gland, t2)
    if mask is not None:
        warnings += anatomy.check_supplied_mask(t2, gland, segment)
    anatomy.check_orientation(t2, gland, segment if mask is None else None)
    return gland, warnings


def _segment_gland(t2: Volume, weights_path: Path) -> Mask:
    # Imported lazily, since PyTorch is slow to import and a supplied mask does not need it.
    from prostate_mil.segmentation.segmenter import load_cached_segmenter

    return load_cached_segmenter(weights_path, weights_path.stat().st_mtime_ns)(t2)
