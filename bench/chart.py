"""Draws docs/performance.svg from the first table of docs/performance.md, so that the two agree."""

import math
import re
from dataclasses import dataclass
from html import escape
from pathlib import Path

from report import END

WIDTH, LEFT, RIGHT, LINE = 820, 310, 750, 19  # pixels: the bars lie between LEFT and RIGHT
MET, MISSED, SLOWER = "#2a6fb0", "#e0a030", "#c8372d"
LEGEND = {MET: "faster", MISSED: "faster, but short of its aim", SLOWER: "slower"}
# The picture has a ground of its own, so it is legible even where the page's theme is not the browser's.
STYLE = """<style>
svg { font: 13px sans-serif; fill: #1f2328 } .ground { fill: #fff } path { stroke: #1f2328 } .grid { opacity: 0.15 }
@media (prefers-color-scheme: dark) { svg { fill: #e6edf3 } .ground { fill: #0d1117 } path { stroke: #e6edf3 } }
</style>"""


@dataclass
class Bar:
    label: str
    ratios: list[float]  # the median's, then perhaps the lowest and the highest of a round
    missed: bool


def read_table(page: str) -> dict[str, list[Bar]]:
    """The bars under each machine's heading."""
    table = re.search(r"(^\|.*\n)+", page, re.MULTILINE)
    groups: dict[str, list[Bar]] = {}
    for line in table[0].splitlines()[2:] if table else []:
        label, _, _, ratio, aim = (cell.strip() for cell in line.split("|")[1:-1])
        if not ratio:
            bars = groups.setdefault(label.replace("**", ""), [])
        else:
            bars.append(Bar(label, [float(number) for number in re.findall(r"[\d.]+", ratio)], "missed" in aim))
    return groups


def text(x: float, y: int, words: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y}"{attributes}>{escape(words)}</text>'


def draw(groups: dict[str, list[Bar]], footnotes: list[str]) -> str:
    """On a logarithmic axis, with bars that start at 1: half as fast is as long as twice as fast."""
    octaves = [math.log2(ratio) for bars in groups.values() for bar in bars for ratio in bar.ratios]
    low, high = math.floor(min([-1, *octaves])), math.ceil(max([1, *octaves]))

    def x_of(ratio: float) -> float:
        return LEFT + (RIGHT - LEFT) * (math.log2(ratio) - low) / (high - low)

    parts = [text(16, 28, "A training step: times as fast as PyTorch", ' font-size="17" font-weight="bold"')]
    for x, (colour, meaning) in zip((16, 100, 320), LEGEND.items(), strict=True):
        parts += [f'<rect x="{x}" y="41" width="12" height="12" fill="{colour}"/>', text(x + 18, 52, meaning)]
    y = 62
    for heading, bars in groups.items():
        y += LINE + 8
        parts.append(text(16, y, heading, ' font-weight="bold"'))
        for octave in range(low, high + 1):
            style = ' class="grid"' if octave else ""
            parts.append(f'<path d="M{x_of(2**octave):.0f} {y + 5}v{LINE * len(bars)}"{style}/>')
        for bar in bars:
            y += LINE
            ratio, *extremes = bar.ratios
            start, end = sorted((x_of(1), x_of(ratio)))
            colour = SLOWER if ratio < 1 else MISSED if bar.missed else MET
            parts += [
                text(LEFT - 10, y, bar.label, ' text-anchor="end"'),
                f'<rect x="{start:.1f}" y="{y - 11}" width="{end - start:.1f}" height="13" fill="{colour}"/>',
                text(x_of(max(1, *bar.ratios)) + 6, y, f"{ratio:.2f}"),
            ]
            if extremes:
                parts.append(f'<path d="M{x_of(extremes[0]):.1f} {y - 4.5}H{x_of(extremes[1]):.1f}"/>')
    y += LINE + 4
    parts += [text(x_of(2**octave), y, f"{2**octave:g}", ' text-anchor="middle"') for octave in range(low, high + 1)]
    for note in footnotes:
        y += LINE
        parts.append(text(16, y, note))
    size = f'width="{WIDTH}" height="{y + 14}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} viewBox="0 0 {WIDTH} {y + 14}">'
    return "\n".join([head, STYLE, f'<rect class="ground" {size} rx="6"/>', *parts, "</svg>\n"])


def write_chart(page: Path) -> None:
    top = page.read_text().partition(END)[0]
    page.with_suffix(".svg").write_text(draw(read_table(top), re.findall(r"^‡.*", top, re.MULTILINE)))


if __name__ == "__main__":
    write_chart(Path(__file__).resolve().parents[1] / "docs/performance.md")
