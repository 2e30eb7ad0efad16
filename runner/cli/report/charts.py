"""Line charts over a run's time, drawn as SVG so that the page needs no script for them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import pygal
from markupsafe import Markup
from pygal.style import Style

COLOURS = ("#4a7fe0", "#e0822b", "#2e9e6b", "#b5489c", "#8466d6", "#1f9bb0", "#a8892a", "#d04a4a")


class Line(NamedTuple):
    label: str
    colour: str
    points: list[tuple[float, float]]  # seconds into the run, and the value
    dashed: bool = False


class Chart(NamedTuple):
    title: str
    lines: list[Line]
    svg: Markup


def line_chart(title: str, lines: Sequence[Line]) -> Chart | None:
    """The legend is left to the page, so that no user's text passes through the SVG."""
    drawn = [line for line in lines if line.points]
    if not drawn:
        return None
    longest = max(line.points[-1][0] for line in drawn)
    highest = max(value for line in drawn for _, value in line.points)
    unit, seconds = (
        ("hours", 3600) if longest > 7200 else ("minutes", 60) if longest > 120 else ("seconds", 1)
    )
    chart = pygal.XY(
        width=560,
        height=260,
        margin=10,
        js=[],
        style=_style([line.colour for line in drawn]),
        show_legend=False,
        disable_xml_declaration=True,
        x_title=f"{unit} of running time",
        range=(0, highest * 1.1 or 1),
        xrange=(0, longest * 1.02 / seconds or 1),
        max_scale=6,
        min_scale=3,
        dots_size=3,
        truncate_label=-1,
        value_formatter="{:,g}".format,
        x_value_formatter="{:g}".format,
    )
    for line in drawn:
        chart.add(
            "",
            [(round(time / seconds, 4), round(value, 4)) for time, value in line.points],
            show_dots=len(line.points) < 10,
            stroke_style={"dasharray": "5, 4" if line.dashed else "none"},
        )
    chart.add_xml_filter(_without_scripts)
    return Chart(title, drawn, Markup(chart.render(is_unicode=True)))


def _without_scripts(svg: Any) -> Any:
    definitions = svg.find("defs")
    for script in definitions.findall("script"):
        definitions.remove(script)
    return svg


def _style(colours: list[str]) -> Style:
    return Style(
        background="transparent",
        plot_background="transparent",
        foreground="var(--muted)",
        foreground_strong="var(--muted)",
        foreground_subtle="var(--rule)",
        guide_stroke_color="var(--rule)",
        major_guide_stroke_color="var(--rule)",
        guide_stroke_dasharray="none",
        major_guide_stroke_dasharray="none",
        font_family="inherit",
        label_font_size=12,
        major_label_font_size=12,
        title_font_size=12,
        opacity="1",
        stroke_opacity="1",
        stroke_width="2",
        colors=colours,
    )
