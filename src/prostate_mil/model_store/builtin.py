"""The location of the cancer model that ships with the package."""

from pathlib import Path

BUILTIN_MODEL_DIRECTORY = Path(__file__).with_name("builtin_model")


def resolve_model(model: Path | str | None) -> Path:
    """Return the directory of `model`. None, or `builtin` if no such path exists, is built in."""
    if model is None or (str(model) == "builtin" and not Path(model).exists()):
        return BUILTIN_MODEL_DIRECTORY
    return Path(model)
