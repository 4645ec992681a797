"""`import-model`: convert a clone of WSAttention-Prostate to a model directory."""

from pathlib import Path

from prostate_mil.model_store.manifest import (
    MANIFEST_FILE,
    EnsembleMember,
    Manifest,
    TrainingDataSummary,
    WeightsFile,
)
from prostate_mil.model_store.published_clone import compute_clone_checksums, find_clone_files
from prostate_mil.networks import published
from prostate_mil.networks.weights import save_weights
from prostate_mil.patches.bag import BagSettings
from prostate_mil.preprocessing.published.reference import read_recipe
from prostate_mil.reports.model_card import write_model_card
from prostate_mil.utils.files import write_atomically
from prostate_mil.utils.paths import check_directory_empty
from prostate_mil.utils.serialization import write_record
from prostate_mil.version import __version__


def import_model(clone: Path | str, output: Path | str) -> Manifest:
    """Convert the published weights, and compute the histograms of their reference study.

    Args:
        clone: The authors' repository, with its Git LFS files pulled. It is not modified.
        output: The model directory, which must be new or empty.

    Returns:
        The model's manifest.

    Raises:
        InputError: A file is missing, corrupt, unsafe to load or of another architecture, or
            `output` is not empty.
    """
    clone_directory, output_directory = Path(clone), Path(output).resolve()
    check_directory_empty(output_directory, "model")
    files = find_clone_files(clone_directory)
    recipe = read_recipe({name: files[name] for name in ("t2", "dwi", "adc")}, files["mask"])
    with write_atomically(output_directory) as temporary_directory:
        pirads_path = temporary_directory / "pirads-0.safetensors"
        cspca_path = temporary_directory / "cspca-0.safetensors"
        save_weights(published.read_pirads_network(files["pirads"]), pirads_path)
        save_weights(published.read_cspca_network(files["cspca"]), cspca_path)
        manifest = Manifest(
            software_version=__version__,
            recipe=recipe,
            architecture=published.ARCHITECTURE,
            bags=BagSettings(tile_count=24, tile_size=64, depth=3),
            members=(
                EnsembleMember(
                    pirads_weights=WeightsFile.from_path(pirads_path),
                    cspca_weights=WeightsFile.from_path(cspca_path),
                ),
            ),
            trained_on=TrainingDataSummary(description="the WSAttention-Prostate authors' data"),
            training={"imported_from": compute_clone_checksums(clone_directory)},
        )
        write_model_card(manifest, temporary_directory)
        write_record(manifest, temporary_directory / MANIFEST_FILE)
    return manifest
