"""`export`: convert a model directory to ONNX."""

from importlib.util import find_spec
from pathlib import Path

from prostate_mil.errors import InputError
from prostate_mil.model_store.builtin import resolve_model
from prostate_mil.model_store.manifest import Manifest
from prostate_mil.utils.files import write_atomically


def export(model: Path | str, output: Path | str) -> Manifest:
    """Write an ONNX graph that scores bags of any number and size as `predict` does.

    Args:
        model: A model directory, or `builtin`.
        output: The ONNX file, which must not exist. For `m.onnx`, any lesion detector is written
            to `m.detector.onnx`.

    Returns:
        The model's manifest.

    Raises:
        InputError: The `onnx` extra is not installed, `model` is invalid, or `output` exists.
    """
    if not (find_spec("onnx") and find_spec("onnxscript")):
        raise InputError("Exporting requires the onnx extra: pip install onnx onnxscript.")
    model_directory = resolve_model(model)
    manifest = Manifest.read(model_directory)
    paths = get_export_paths(manifest, Path(output))
    for path in paths.values():
        if path.exists():
            raise InputError(f"{path} already exists. Delete it, or choose another output file.")
    # Imported after validation, because importing PyTorch is slow.
    from prostate_mil.networks.onnx import write_detector_onnx, write_onnx

    for network, path in paths.items():
        write_graph = write_detector_onnx if network == "detector" else write_onnx
        with write_atomically(path) as temporary_path:
            write_graph(model_directory, manifest, temporary_path)
    return manifest


def get_export_paths(manifest: Manifest, output: Path) -> dict[str, Path]:
    """Return the file that `export` writes for each of `mil` and `detector` that the model has."""
    paths = {"mil": output} if manifest.has_grade else {}
    if manifest.has_detector:
        paths["detector"] = output.with_suffix(f".detector{output.suffix}")
    return paths
