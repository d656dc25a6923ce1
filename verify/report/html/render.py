"""Fills in the templates. Everything that a user or a kernel wrote is escaped, and the page loads nothing."""

from collections.abc import Sequence

import jinja2

from .. import wording
from ..error_map import WRONG
from ..model import KernelReport, Measurement
from ..versions import environment
from . import drawing


def render(reports: Sequence[KernelReport], benchmark: Sequence[Measurement] = ()) -> str:
    """Returns the whole page."""
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals.update(wording=wording, drawing=drawing, WRONG=WRONG)
    templates.filters.update(number="{:,}".format, milliseconds=_milliseconds)
    page = templates.get_template("report.html")
    return wording.printable(page.render(reports=reports, benchmark=benchmark, environment=environment()))


def _milliseconds(time: float) -> str:
    return f"{time:,.0f} ms" if time >= 100 else f"{time:.3g} ms"
