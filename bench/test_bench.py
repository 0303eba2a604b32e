"""The benchmark's arithmetic, on made-up programs, and that the published page and chart are those of results.json."""

import shutil
import tempfile
import unittest
from dataclasses import asdict
from pathlib import Path
from typing import Any
from unittest.mock import patch

from chart import read_table, write_chart
from figures import Figure
from programs import BENCH, Line, Programs
from report import ratio_with_range, table_of, verdict, write_tables
from rows import ROWS
from run import load


class Scripted(Programs):
    """Each side reports the next of its times."""

    def __init__(self, times: dict[str, list[float]]) -> None:
        super().__init__(Path(), "cpu", 3, Path())
        self.times = times
        self.order: list[str] = []

    def step(self, side: str) -> list[Line]:
        self.order.append(side)
        return [{"ms_per_step": self.times[side].pop(0), "peak_mib": 55 if "bf16" in side else 100}]

    def ours(self, words: str, env: dict[str, str] | None = None) -> list[Line]:
        return self.step("our " + words.split()[-1])

    def peer(self, words: str, env: dict[str, str] | None = None) -> list[Line]:
        return [{"gflop": 1}] if "arithmetic" in words else self.step("their " + words.split()[-1])

    def limits(self, what: str, env: dict[str, str] | None = None) -> list[Line]:
        return [{"peak_gflops": 100}]


def bf16_row(peer_bf16: bool) -> tuple[list[str], list[tuple[str, str, str]]]:
    programs = Scripted(
        {"our f32": [20, 25, 40], "our bf16": [5, 20, 10], "their f32": [40, 50, 60], "their bf16": [30, 20, 20]}
    )
    programs.peer_bf16 = peer_bf16
    with patch("rows.has_bf16_instructions", lambda: peer_bf16), patch("rows.has_many_cores", lambda: False):
        figures = [f for f in ROWS["cpu"]["mobilenet:bf16"].measure(programs) if f.table != "floors"]
    return programs.order, [(f.other_name, ratio_with_range(f), verdict(f)) for f in figures]


class Benchmark(unittest.TestCase):
    def test_the_sides_alternate_and_the_median_counts(self) -> None:
        order, figures = bf16_row(peer_bf16=True)
        self.assertEqual(order, ["our f32", "our bf16", "their f32", "their bf16"] * 3)
        expected = [
            ("eager PyTorch in f32", "2.00 (1.50 to 2.00)", "1.25"),
            ("our f32", "2.50 (1.25 to 4.00)", ""),
            ("PyTorch's f32", "5.00 (2.50 to 8.00)", ""),
            ("PyTorch's bf16, its faster", "2.00 (1.00 to 6.00)", "2.3, **missed**"),
            ("our f32", "0.55", "0.6"),
        ]
        self.assertEqual(figures, expected)

    def test_the_peers_bf16_can_be_left_out(self) -> None:
        order, figures = bf16_row(peer_bf16=False)
        self.assertNotIn("their bf16", order)
        self.assertEqual([aim for _, _, aim in figures], ["1.25", "1", "", "0.6"])

    def test_the_later_row_reaches_the_table_and_the_chart(self) -> None:
        def row(time: str, ours: list[float]) -> dict[str, Any]:
            return {"time": time, "figures": [asdict(Figure("models", "mobilenet", ours, [6], "PyTorch", aim=3))]}

        rows = {"mobilenet": row("2025", [1]) | {"caveat": "older"}, "mobilenet:bf16": row("2026", [2, 3, 12])}
        (bar,) = read_table(table_of({"host": {"device": "cpu", "rows": rows}}, "models") + "\n")["host"]
        self.assertEqual((bar.label, bar.ratios, bar.missed), ("mobilenet", [2, 0.5, 3], True))

    def test_the_page_and_the_chart_are_current(self) -> None:
        with tempfile.TemporaryDirectory() as folder:
            page = Path(shutil.copy(BENCH.parent / "docs/performance.md", folder))
            write_tables(load(BENCH / "results.json"), page)
            write_chart(page)
            for path in page, page.with_suffix(".svg"):
                published = (BENCH.parent / "docs" / path.name).read_text()
                self.assertEqual(published, path.read_text(), "run bench/run.py without rows")


if __name__ == "__main__":
    unittest.main()
