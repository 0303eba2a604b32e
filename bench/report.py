"""From stored results to the tables of docs/performance.md."""

import math
import re
from pathlib import Path
from statistics import median
from typing import Any

from figures import TABLES, Figure, Rounds
from rows import ROWS

BEGIN, END = "<!-- bench/run.py writes {} -->", "<!-- to here -->"
# name: {"device": ..., "rows": {name: {"time", "versions", "figures", and perhaps a "caveat"}}}
Machines = dict[str, Any]
# For stored rows that bench/run.py did not measure as it does now. Measuring a row again removes its mark.
CAVEATS = {
    "older": ("‡", "Measured with the first release (commit 02e13ec) or earlier; the kernels have changed since."),
}


def amount(rounds: Rounds, unit: str) -> str:
    """The median, to three digits or more."""
    value = median(rounds)
    decimals = max(0, 2 - math.floor(math.log10(value))) if value > 0 and unit != "MiB" else 0
    return f"{value:,.{decimals}f} {unit}"


def ratio_with_range(f: Figure) -> str:
    ratios = f.ratios_by_round()
    return f"{f.ratio():.2f}" + f" ({min(ratios):.2f} to {max(ratios):.2f})" * (min(ratios) < max(ratios))


def verdict(f: Figure) -> str:
    return "" if f.aim is None else f"{round(f.aim, 2):g}" + ", **missed**" * f.misses()


def summary(f: Figure) -> str:
    """A line for the terminal."""
    sides = f"{amount(f.ours, f.unit)} beside {amount(f.other, f.unit)} ({f.other_name})"
    return f"{f.what}: {sides}; {TABLES[f.table].ratio}: {ratio_with_range(f)}; aim: {verdict(f) or 'none'}"


def figures_of(machine: dict[str, Any], table: str) -> list[tuple[Figure, str | None]]:
    """In the order of the rows, each with its caveat. Of two rows that measure one thing, the later counts."""
    latest: dict[str, dict[str, Any]] = {}
    for row in (machine["rows"][name] for name in ROWS[machine["device"]] if name in machine["rows"]):
        for what in (figure["what"] for figure in row["figures"] if figure["table"] == table):
            if what not in latest or row["time"] > latest[what]["time"]:
                latest[what] = row
    return [
        (Figure(**figure), row.get("caveat"))
        for what, row in latest.items()
        for figure in row["figures"]
        if (figure["table"], figure["what"]) == (table, what)
    ]


def table_of(machines: Machines, name: str) -> str:
    table, caveats = TABLES[name], set()
    groups: dict[str, list[list[str]]] = {}
    for machine_name, machine in machines.items():
        previous = None
        for f, caveat in figures_of(machine, name):
            caveats.add(caveat)
            subject = [f.what + (f" {CAVEATS[caveat][0]}" if caveat else "")]
            subject += [amount(f.ours, f.unit)] * table.shows_ours
            other, heading = amount(f.other, f.unit), f"**{machine_name}**"
            if table.names_others:
                other += f", {f.other_name}"
            elif f.other_name != table.other:
                heading += f", against {f.other_name}"
            cells = [""] * len(subject) if subject == previous else subject
            groups.setdefault(heading, []).append([*cells, other, ratio_with_range(f), verdict(f)])
            previous = subject
    if not groups:
        return "Not measured."
    aim = "aim: at least" if table.gains else "aim: at most"
    head = [table.subject, *["fusegrad"] * table.shows_ours, table.other, table.ratio, aim]
    lines = [head, ["---"] * len(head)]
    for heading, group in groups.items():
        lines += [[heading] + [""] * (len(head) - 1), *group]
    body = "\n".join("|" + "".join(f" {cell} |" if cell else " |" for cell in line) for line in lines)
    return "\n\n".join([body, *(" ".join(CAVEATS[caveat]) for caveat in CAVEATS if caveat in caveats)])


def versions_of(machines: Machines) -> str:
    lines = []
    for name, machine in machines.items():
        rows = machine["rows"].values()
        versions = sorted({f"{program} {version}" for row in rows for program, version in row["versions"].items()})
        lines.append(f"- {name}: {', '.join(versions)}.")
    return "\n".join(lines)


def write_tables(machines: Machines, page: Path) -> None:
    """Fills each table's place in the page. One that has no place yet is appended."""
    text = page.read_text() if page.exists() else "# Performance\n"
    blocks = {name: table_of(machines, name) for name in TABLES} | {"versions": versions_of(machines)}
    for name, block in blocks.items():
        begin = BEGIN.format(name)
        place = re.search(f"{re.escape(begin)}.*?{END}", text, re.DOTALL)
        before, after = (text[: place.start()], text[place.end() :]) if place else (text + "\n", "\n")
        text = f"{before}{begin}\n\n{block}\n\n{END}{after}"
    page.write_text(text)
