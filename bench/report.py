"""From stored results to the tables of docs/performance.md and a bar chart."""

import math
from html import escape
from pathlib import Path
from typing import Any

from rows import ROWS, STEPS, TABLES, Figure

BEGIN, END = "<!-- bench/run.py writes from here -->", "<!-- to here -->"
Machines = dict[str, Any]  # name: {"device": ..., "rows": {name: {"date", "versions", "figures"}}}


def number(value: float) -> str:
    return f"{value:,.{max(0, 2 - math.floor(math.log10(value))) if value > 0 else 0}f}"


def table_line(f: Figure) -> str:
    if f.at_most is not None or (f.times_less is None and f.ours > f.other):
        ratio, target = f"{f.ours / f.other:.2f} times that", f"at most {f.at_most:g}" if f.at_most else ""
        missed = f.at_most is not None and f.ours > f.at_most * f.other
    else:
        ratio, target = f"{f.other / f.ours:.2f}x", f"{f.times_less:g}x" if f.times_less else ""
        missed = f.times_less is not None and f.other < f.times_less * f.ours
    cells = f.what, f"{number(f.ours)} {f.unit}", f"{number(f.other)} {f.unit}", f.other_name, ratio, target
    return f"| {' | '.join(cells)}{', **missed**' * missed} |"


def figures_of(machine: dict[str, Any], table: str) -> list[Figure]:
    rows = [machine["rows"][name] for name in ROWS[machine["device"]] if name in machine["rows"]]
    return [Figure(**figure) for row in rows for figure in row["figures"] if figure["table"] == table]


def tables(machines: Machines) -> str:
    lines = []
    for name, machine in machines.items():
        rows = machine["rows"].values()
        versions = sorted({f"{program} {version}" for row in rows for program, version in row["versions"].items()})
        lines += [f"### {name}", "", f"With {', '.join(versions)}.", ""]
        for table in TABLES:
            if figures := figures_of(machine, table):
                lines += [f"| {table} | fusegrad | beside | which is | ratio | target |", "|" + " --- |" * 6]
                lines += [*map(table_line, figures), ""]
    return "\n".join(lines)


def write_tables(machines: Machines, page: Path) -> None:
    text = page.read_text() if page.exists() else "# Performance\n"
    if BEGIN not in text:
        text += f"\n{BEGIN}\n{END}\n"
    page.write_text(f"{text.partition(BEGIN)[0]}{BEGIN}\n\n{tables(machines)}\n{END}{text.rpartition(END)[2]}")


def chart(machines: Machines) -> str:
    """A bar a model: how many times as fast as PyTorch in its fastest mode."""
    width, left, room, line = 760, 250, 330, 24
    groups = {
        name: [f for f in figures_of(machine, STEPS) if not f.other_name.endswith("graph") and "AVX2" not in f.what]
        for name, machine in machines.items()
    }
    scale = room / max([1.0, *(f.other / f.ours for figures in groups.values() for f in figures)])
    y = 28
    parts = [f'<text x="16" y="{y}" font-size="16" font-weight="bold">Training speed, with PyTorch\'s as 1</text>']
    for name, figures in groups.items():
        if not figures:
            continue
        y += line + 10
        top = y + 7
        parts.append(f'<text x="16" y="{y}" font-weight="bold">{escape(name)}: against {figures[0].other_name}</text>')
        for f in figures:
            y += line
            length, colour = scale * f.other / f.ours, "#2a6fb0" if f.ours <= f.other else "#c2622d"
            parts += [
                f'<text x="{left - 10}" y="{y}" text-anchor="end">{escape(f.what)}</text>',
                f'<rect x="{left}" y="{y - 13}" width="{length:.1f}" height="17" fill="{colour}"/>',
                f'<text x="{left + max(length, scale) + 8:.1f}" y="{y}"><tspan font-weight="bold">'
                f'{f.other / f.ours:.2f}x</tspan><tspan dx="8" fill="#666">{number(f.ours)} / {number(f.other)} ms'
                "</tspan></text>",
            ]
        parts.append(f'<path d="M{left + scale:.1f} {top}V{y + 8}" stroke="#222" stroke-dasharray="3 3"/>')
    size = f'width="{width}" height="{y + 20}"'
    head = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13" fill="#222">'
    return "\n".join([head, f'<rect {size} fill="#fff"/>', *parts, "</svg>\n"])
