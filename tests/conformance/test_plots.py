"""The pages of diff, compare and check."""

import json
import math
import re

import numpy as np
import onnx
import pytest

from refrt_conformance.reports.plot import Entry, Page, Plot, Point
from tests.cli.calling import call
from tests.conformance import fakes
from tests.conformance.browser import open_page
from tests.support import parse_model

HOSTILE = '</script><img src="x" onerror="document.title = 1">$data'
NORM = """g (float[4] x) => (float[4] y) {
    [square] s = Mul(x, x)
    [root] r = Sqrt(s)
    [squash] y = Tanh(r)
}"""


def content(path):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', path.read_text())[1])


def values(plot, series=0):
    return {point["name"]: float(point["values"][series] or "-1") for point in plot["points"]}


def marks(plot):
    return {point["name"]: point["mark"] for point in plot["points"] if point["mark"]}


@pytest.fixture
def norm(tmp_path):
    onnx.save(parse_model(NORM), tmp_path / "norm.onnx")
    np.save(tmp_path / "x.npy", np.float32([0.3, 0.7, 1.1, 300]))
    return tmp_path / "norm.onnx", "-i", tmp_path / "x.npy", "--html", tmp_path / "page.html"


def test_diff_plots_shares_and_marks_the_guilty_node(norm):
    assert call("diff", *norm, "-b", "refrt:reference", "--against", fakes.named(fakes.WrongTanh)).status == 1
    page = content(norm[-1])
    (plot,) = page["plots"]
    assert (page["tone"], marks(plot), plot["limits"]) == ("bad", {"squash": "guilty"}, [["bound", 1]])
    assert all(0 <= share <= 1 for share in values(plot).values())
    assert [1000 < share < math.inf for share in values(plot, 1).values()] == [False, False, True]


def test_check_plots_errors_and_magnitudes(norm):
    assert call("check", *norm).status == 0
    errors, room = content(norm[-1])["plots"]
    assert 0 < values(errors)["squash"] < 1e-7
    assert (values(room), room["limits"][0][1]) == ({"square": 90000, "root": 300, "squash": 1}, 65504)


def test_compare_plots_own_and_accumulated_errors(norm, tmp_path):
    onnx.save(parse_model(NORM.replace("Sqrt", "Abs")), tmp_path / "other.onnx")
    assert call("compare", norm[0], tmp_path / "other.onnx", *norm[1:], "--tolerance", 0.02).status == 1
    page = content(norm[-1])
    (plot,) = page["plots"]
    assert (page["tone"], marks(plot), plot["limits"][0][1]) == ("bad", {"root": "does the harm"}, 0.02)
    assert [[error > 0.02 for error in values(plot, series).values()] for series in (0, 1)] == [
        [False, True, False],
        [False, True, True],
    ]


def test_compare_plots_saved_values(norm, tmp_path):
    x = np.float32([0.3, 0.7, 1.1, 2])
    np.savez(tmp_path / "values.npz", x=x, s=x * x, r=x * 1.1, y=np.tanh(x * 1.1))
    assert call("compare", tmp_path / "values.npz", norm[0], *norm[-2:]).status == 1
    (plot,) = content(norm[-1])["plots"]
    assert next(iter(marks(plot))) == "root" and values(plot)["square"] == 0


@pytest.mark.parametrize("command", ["check", "diff", "compare"])
def test_a_page_does_not_replace_the_model(norm, command):
    before = norm[0].read_bytes()
    assert (call(command, *[norm[0]] * (command == "compare"), *norm[:-1], norm[0]).status, norm[0].read_bytes()) == (
        2,
        before,
    )


def test_in_a_browser(tmp_path):
    odd = [0.0, math.inf, math.nan, None, 5e-324, 1e300]
    points = [Point(f"n{i}", "Add", [odd[i] if i < len(odd) else i * 1e-9]) for i in range(3000)]
    points[2000] = Point(HOSTILE, HOSTILE, [1e100], "guilty")
    plots = [Plot("Errors", "", [HOSTILE], points, {"bound": 1}), Plot("Nothing", "", ["a"], points[3:4])]
    entries = [Entry("error", "bad", HOSTILE, [HOSTILE])]
    (tmp_path / "page.html").write_text(Page("diff", HOSTILE, "Wrong.", "bad", entries, plots).html())

    def send(kind, target):
        page(f"box = {target}.getBoundingClientRect()")
        page("at = {clientX: box.x + box.width / 2, clientY: box.y + box.height / 2}")
        page(f"svg.dispatchEvent(new PointerEvent('{kind}', at))")
        return page("document.querySelector('.tip').innerText")

    with open_page(tmp_path / "page.html", tmp_path / "profile") as page:
        page("svg = document.querySelector('svg'); dots = () => svg.querySelectorAll('.point')")
        assert page("[dots().length, /NaN|Infinity/.test([...dots()].map(dot => dot.outerHTML))]") == [2999, False]
        for index, shown in enumerate(["0", "infinite", "NaN"]):
            assert re.fullmatch(rf"n{index}\n.*: {shown}", send("pointermove", f"dots()[{index}]"), re.DOTALL)
        assert send("click", "dots()[1999]").startswith(HOSTILE)
        page("svg.dispatchEvent(new KeyboardEvent('keydown', {key: 'ArrowRight'}))")
        assert send("pointermove", "dots()[0]").startswith("n2001")
        send("pointerdown", "dots()[1000]")
        send("click", "dots()[2000]")
        assert 900 < page("dots().length") < 1100
        assert page("[document.images.length, performance.getEntriesByType('resource').length]") == [0, 0]
        assert page("document.title") == f"refrt diff: {HOSTILE}"
        assert "No node was measured." in page("document.body.innerText")
