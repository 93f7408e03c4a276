"""Blocks as HTML."""

from base64 import b64encode
from hashlib import sha256
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from pgveil.console.charts import darkened
from pgveil.console.wording import printable

_STYLE = (files(__package__) / "templates" / "style.css").read_text(encoding="utf-8")

# No script, and nothing to fetch: the style and the charts are in the page.
CONTENT_SECURITY_POLICY = (
    f"default-src 'none'; style-src 'sha256-{b64encode(sha256(_STYLE.encode()).digest()).decode()}'; "
    "img-src data:; form-action 'self'; base-uri 'none'"
)

_templates = Environment(
    loader=PackageLoader(__package__),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    finalize=lambda value: printable(value) if type(value) is str else value,
)
_templates.globals.update(style=Markup(_STYLE), content_security_policy=CONTENT_SECURITY_POLICY)
_templates.filters["base64"] = lambda text: b64encode(text.encode()).decode()
_templates.filters["darkened"] = darkened


def render(template: str, **values: object) -> str:
    return _templates.get_template(f"{template}.html").render(values)
