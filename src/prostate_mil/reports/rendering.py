"""HTML rendering with Jinja. Autoescaping is on, so user input cannot inject markup."""

import base64
from functools import cache
from io import BytesIO
from pathlib import Path

import jinja2

from prostate_mil.utils.files import write_text
from prostate_mil.version import __version__


def render_template(template_name: str, path: Path, **context: object) -> None:
    """Render the package template `template_name` with `context`, and write `path` atomically."""
    write_text(_get_environment().get_template(template_name).render(context), path)


def encode_data_url(image_format: str, image: BytesIO) -> str:
    """Return a base64 data URL of `image`, which is encoded as `image_format`, such as `png`."""
    return f"data:image/{image_format};base64,{base64.b64encode(image.getvalue()).decode()}"


@cache
def _get_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("prostate_mil.reports"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals["package_version"] = __version__
    return environment
