"""Drives the page of the tape in headless Chromium: tests/course/page.py [--build DIR] [--screenshots DIR]

Exits with 77 if Chromium is not installed, or FG_TEST_BROWSER is 0.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

from browser import PROGRAM, Browser

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("--build", type=Path, default=Path(__file__).resolve().parents[2] / "build")
parser.add_argument("--screenshots", type=Path, help="also save pictures here, and print each page's size and time")
ARGS = parser.parse_args()
MARKUP = "</script><!--<img src=x onerror=\"document.title='run'\">&amp;\\{{x}}"


class Page(unittest.TestCase):
    @classmethod
    def setUpClass(cls):
        folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        cls.addClassCleanup(folder.cleanup)
        cls.folder = Path(folder.name)
        environment = {name: value for name, value in os.environ.items() if name != "FG_FUSION"}
        program = ARGS.build.resolve() / "tests/course/pages"
        cls.block_bytes = int(subprocess.check_output([program], cwd=cls.folder, env=environment))
        cls.browser = Browser(cls.folder / "profile")
        cls.addClassCleanup(cls.browser.close)

    def open(self, name):
        self.path = self.folder / f"{name}.html"
        self.browser.open(self.path)
        if ARGS.screenshots:
            took = self.browser.evaluate("performance.getEntriesByType('navigation')[0].loadEventStart")
            print(f"{self.path.name}: {self.path.stat().st_size:,} bytes, loaded in {took:.0f} ms")

    def tearDown(self):
        self.assertEqual(self.browser.seen("Runtime.exceptionThrown", "Log.entryAdded"), [])
        requests = [event["request"]["url"] for event in self.browser.seen("Network.requestWillBeSent")]
        self.assertEqual(requests, [self.path.as_uri()])

    def shows(self, selector, *expected):
        self.assertEqual(self.browser.texts(selector), list(expected))

    def look(self, name):
        if ARGS.screenshots:
            self.browser.screenshot(ARGS.screenshots / f"{name}.png")

    def visit_every_step(self):
        counts = "steps.map((_, i) => (goTo(i), document.querySelectorAll('.box.lit').length))"
        self.assertEqual(set(self.browser.evaluate(counts)), {1})

    def test_scalars_play_forwards_and_back(self):
        self.open("scalars")
        self.shows("#title", "Forward 1 of 3: mul")
        self.shows(".box.lit", "mul result = 6")
        self.shows(".rule.now", "y = a · b")
        self.shows("#saves", "Saves: a (8 bytes), b (8 bytes)")
        saved = []
        for _ in range(6):
            saved += self.browser.texts("#saved")
            self.browser.press("ArrowRight")
        self.assertEqual(saved, [f"Saved for backward: {n} bytes (peak 24 bytes)" for n in (16, 16, 24, 16, 16, 0)])

        self.shows("#title", "Backward 3 of 3: mul")
        self.shows(".rule.now", "da = g · b; db = g · a")
        self.shows(".box.leaf", "w = 3 grad 32", "x = 2 grad 16 + 48 = 64")
        self.shows(".share", "32", "48")
        self.assertEqual(
            self.browser.texts(".tensor")[-1], "b: x f64[] value 2 gradient so far 16 + from this use 48 = sum 64"
        )
        self.look("scalars")
        self.browser.press("ArrowLeft")
        self.shows(".box.leaf", "w = 3", "x = 2 grad 16")
        self.browser.press("ArrowLeft")
        self.shows(".box.op", "mul result = 6", "add y = 8 grad 8 + 8 = 16", "mul loss = 64 grad 1")
        self.shows(".share", "8 + 8")

        self.browser.press("Home")
        self.shows(".edge.gradient")
        self.browser.click("#slider", 0.6)
        self.shows("#title", "Backward 1 of 3: mul")
        self.browser.click(".box.op")
        self.shows("#title", "Backward 3 of 3: mul")
        self.browser.press(" ")
        self.shows("#play", "pause")

    def test_a_fused_block_tells_what_its_nodes_stand_for(self):
        self.open("block")
        self.assertEqual(self.browser.evaluate("peakBytes"), self.block_bytes)
        self.browser.evaluate("goTo(ops.find(op => op.name === 'conv2d_1x1').backwardStep)")
        self.shows("#parts", "Stands for: batch norm (normalising) → relu6 → conv2d_1x1 → batch norm (measuring)")
        self.assertEqual(len(self.browser.texts("#panel canvas")), 4)  # of x, y and their gradients
        self.assertEqual(len(self.browser.texts("#panel .histogram")), 4)
        self.look("block")
        self.browser.press("ArrowRight")
        self.assertTrue(any("gradient so far" in text for text in self.browser.texts(".tensor")))  # the shortcut's
        self.browser.evaluate("goTo(ops.length - 3)")
        self.shows("#parts", "Stands for: add (the last layer's bias) → silu")
        self.shows(".rule.now", "y = silu(x + β)")
        self.visit_every_step()

    def test_a_norm_that_fusion_made_up_is_not_shown(self):
        self.open("no-norm")
        self.browser.evaluate("goTo(ops.findIndex(op => op.name === 'conv2d'))")
        self.shows("#parts", "Stands for: ncrelu → conv2d")
        self.shows(".rule.now", "y = W im2col(u), with u = ncrelu(x)")
        self.browser.press("ArrowRight")
        self.shows(".rule", "y = x · gate", "dx = h, with h = g · gate")
        self.visit_every_step()

    def test_a_block_that_stores_no_expanded_tensor_says_so(self):
        self.open("expansion")
        self.browser.evaluate("goTo(0)")
        self.shows("#parts", "Stands for: conv2d_1x1 → batch norm → relu6 → conv2d_depthwise")
        self.shows(".rule.now", "y = K im2col(relu6(norm(e))), with e = W x")
        self.visit_every_step()

    def test_mobilenet_is_small_and_its_layers_collapse(self):
        self.open("mobilenet")
        self.assertLess(self.path.stat().st_size, 5e6)
        rows = self.browser.texts(".box.op, .box.fused, .box.layer")
        self.assertLessEqual(len(rows), 14)
        self.browser.evaluate("goTo(ops.find(op => op.layer === 'blocks.3.2.conv_dw').backwardStep)")
        self.shows(".box.lit .name", "▸ blocks.3")
        self.look("mobilenet")
        self.browser.press("+")
        self.shows(".box.lit .name", "▸ blocks.3.2")
        self.browser.click(".box.lit")
        self.shows(".box.lit .name", "conv2d_depthwise")
        self.look("mobilenet-open")
        self.browser.press("-", "-", "Home")
        self.shows(".box.op, .box.fused, .box.layer", *rows)

    def test_a_long_tape_says_what_it_left_out(self):
        self.open("long")
        self.assertRegex(self.browser.texts("#notes")[0], "last 1,000 ops .* the 4,000 before")
        self.shows(".box.lit", "add_scalar result = 4001")
        scrolled = "new Promise(done => (graph.onscroll = () => done(), graph.scrollTop = graph.scrollHeight))"
        self.browser.evaluate(scrolled)
        self.assertEqual(self.browser.texts(".box.op")[-1], "add_scalar f64[]")
        self.shows(".box.lit")  # far above, and so not drawn
        self.browser.press("End")
        self.shows(".box.lit", "add_scalar result = 4001 grad 1")
        self.shows("#title", "Backward 1000 of 1000: add_scalar")

    def test_names_stay_text_and_a_failed_pass_shows_how_far_it_came(self):
        self.open("odd")
        self.shows("h2", MARKUP)
        self.shows(".rule.backward", "dx = <b>g</b>")
        self.assertEqual(self.browser.texts(".tensor")[0], f"x: {MARKUP} f64[3] value NaN -inf 1")
        self.assertIn(f"The pass failed: {MARKUP}: a gradient from backward is", self.browser.texts("#notes")[0])
        self.browser.press("ArrowRight")
        self.assertIn("699050 not finite of its first [349525,3]", self.browser.texts(".tensor")[1])
        self.browser.evaluate("goTo(ops.length - 2)")
        self.assertIn("Left out: 8 more inputs.", self.browser.texts("#panel p"))
        self.browser.press("End")
        self.shows("img")

    def test_a_loss_that_is_nan_gets_its_forward_and_the_op_to_blame(self):
        self.open("nan")
        failure, blame = self.browser.texts("#notes p")
        self.assertIn("the loss is not finite", failure)
        self.assertEqual(blame, "The first result that is not finite is that of log, in step 2.")
        self.browser.press("ArrowRight")
        self.shows(".box.lit", "log f32[8,8], not finite")
        self.assertIn("no value is finite", self.browser.texts(".tensor")[1])
        self.assertLess(self.browser.evaluate("document.querySelector('.box.leaf text').getBBox().width"), 290)
        self.look("nan")

    def test_ops_that_ran_unwatched_show_what_they_saved(self):
        self.open("second")
        self.assertIn("7 of the ops ran before fg_record_page", self.browser.texts("#notes")[0])
        self.browser.evaluate("goTo(ops.length)")
        self.assertIn("gradient g, after its hook 2", self.browser.texts(".tensor")[0])
        self.browser.press("End")
        self.shows(".box.leaf", "x = 2 5 uses: grad -24")

    def test_every_built_in_op_has_a_rule(self):
        self.open("second")
        self.browser.evaluate("goTo(ops.find(op => op.name === 'accumulate').backwardStep)")
        self.shows(".rule.now", "da = g; db = g")
        names = set(re.findall(r"^backward \d+ (\w+)", (self.folder / "cases.txt").read_text(), re.MULTILINE))
        self.assertLessEqual({"add", "conv2d_dx", "unpool"}, names)
        lacks_rule = "op => !RULES.has(op.name) && !isConvolution(op) && !isNormPass(op)"
        built_in = (
            f"{sorted(names - {'join'})}.map(name => ({{name, builtin: true, inputCount: 8}}))"  # join is the cases'
        )
        self.assertEqual(self.browser.evaluate(f"{built_in}.filter({lacks_rule}).map(op => op.name)"), [])


if __name__ == "__main__":
    if not PROGRAM or os.environ.get("FG_TEST_BROWSER") == "0":
        print("FG_TEST_BROWSER is 0" if PROGRAM else "Chromium is not installed")
        sys.exit(77)
    unittest.main(argv=sys.argv[:1])
