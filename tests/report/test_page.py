import json
import re

import matplotlib
import pytest

import prefixscore
from prefixscore._report.show.charts import Bars, Intervals, as_svg
from prefixscore.tasks import DecideTask
from tests.report.conftest import HTML
from tests.support import CASES


@pytest.mark.parametrize("compared", [False, True])
def test_the_page_stands_alone_and_a_label_of_html_stays_text(
    compared, jobs, cli, browser, tmp_path
):
    file, outputs = tmp_path / "page.html", [jobs.first, jobs.second][: 1 + compared]
    run = cli("report", *outputs, "--by=team", "--html", file)
    assert run.status == 0 and "\x1b" not in run.out and r"</td>\x1b[2J" in run.out

    page, fetched, complaints = browser.new_page(), [], []
    page.on("request", lambda request: fetched.append(request.url))
    for event in ("console", "dialog", "pageerror"):
        page.on(event, lambda complaint: complaints.append(complaint))
    page.goto(file.as_uri())
    assert (fetched, complaints, page.locator("img, script").count()) == ([file.as_uri()], [], 0)
    assert HTML in page.locator("td").all_text_contents()
    assert page.locator("svg text", has_text="<img src=x").is_visible()
    charts = page.locator("svg").all()
    assert len(charts) == (2 if compared else 3)
    for chart in charts:
        frame = chart.bounding_box()
        dots = [dot.bounding_box() for dot in chart.locator(".dot use").all()]
        assert dots and all(0 <= dot["x"] - frame["x"] <= frame["width"] for dot in dots)
        assert all(0 <= dot["y"] - frame["y"] <= frame["height"] for dot in dots)
    accuracy = page.locator("dt:text-is('Accuracy') + dd").first.text_content()
    assert accuracy in run.out


URL = "https://example.com/" + "tracking0123456789" * 12
OUT_OF_VIEW = """() => {
  const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), lost = [];
  while (walker.nextNode()) {
    const node = walker.currentNode, range = document.createRange();
    const frame = node.parentElement.closest("svg, td, th, dd, body").getBoundingClientRect();
    const right = Math.min(frame.right, innerWidth);
    for (const word of node.data.matchAll(/\\S+/g)) {
      range.setStart(node, word.index), range.setEnd(node, word.index + word[0].length);
      const own = range.getBoundingClientRect();
      if (own.width && (own.left < frame.left - 1 || own.right > right + 1)) lost.push(word[0]);
    }
  }
  return lost;
}"""


@pytest.fixture(scope="module")
def decisions(tiny_model, tmp_path_factory):
    """Two jobs over two files of one name, with a long unbroken text wherever a user's can be."""
    folder = tmp_path_factory.mktemp("decisions")
    questions = [
        {"type": "boolean", "question": "Has the customer waited for longer than we promised?"},
        {"question": "Which team?", "options": ["billing_" * 9, "请求退款" * 6, "account"]},
    ]
    sites = [URL, "W" * 40, "请求退款" * 12]
    for language in ("en", "de"):
        rows = [
            {"state": f"{n} {URL}", "site" * 20: sites[n % 3], "gold": {0: n > 0, 1: "account"}}
            for n in range(5)
        ]
        (folder / "in" / language).mkdir(parents=True)
        (folder / "in" / language / "rows.json").write_text(json.dumps(rows))
    task, outputs = (
        DecideTask(questions=questions, gold_column="gold"),
        [folder / ("o" * 99), folder / "b"],
    )
    for output, model in zip(outputs, (tiny_model, CASES / "decision_tiny"), strict=True):
        prefixscore.run(folder / "in", output, model=model, task=task, no_ray=True)
    return outputs


@pytest.mark.parametrize("count", [1, 2])
def test_all_text_is_in_view_at_any_width(count, decisions, cli, browser, tmp_path):
    run = cli("report", *decisions[:count], "--by", "site" * 20, "--html", tmp_path / "page.html")
    assert run.status == 0
    page = browser.new_page()
    page.goto((tmp_path / "page.html").as_uri())
    for width in (320, 390, 768, 1010, 1280):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate(OUT_OF_VIEW) == []
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        texts = page.locator("td[data-heading=text]").all()
        assert texts and all(text.bounding_box()["width"] > 125 for text in texts)


def test_rows_questions_and_axes_are_named_as_a_reader_knows_them(
    decisions, cli, browser, tmp_path
):
    cli("report", decisions[0], "--by", "site" * 20, "--rows=99", "--html", tmp_path / "page.html")
    page = browser.new_page()
    page.goto((tmp_path / "page.html").as_uri())
    rows = set(page.locator("td[data-heading=input]").all_text_contents())
    assert rows and all(re.fullmatch(r"row \d of (en|de)/rows.json", row) for row in rows)
    assert set(page.locator("td[data-heading=question]").all_text_contents()) == {
        "Has the customer waited for longer than we promised?",
        "Which team?",
    }
    ticks = page.locator("svg[aria-label=accuracy] .xtick text").all_text_contents()
    assert ticks == ["0%", "25%", "50%", "75%", "100%"]


@pytest.mark.parametrize("values", [(0, 1), (0.02, 7.3), (1 - 1e-16, 1), (0, 0), (3e4, 2e6)])
def test_an_axis_has_distinct_round_ticks_and_stays_above_0(values):
    chart = as_svg(Bars("loss", list(values), [3]))
    ticks = [tick.text for tick in chart.findall(".//g[@class='xtick']//text")]
    ends = [float(tick.replace("k", "e3").replace("M", "e6")) for tick in (ticks[0], ticks[-1])]
    assert 0 <= ends[0] <= values[0] + 1e-12 and ends[1] >= values[1]
    assert 2 <= len(set(ticks)) == len(ticks) <= 7 and max(map(len, ticks)) <= 6
    assert chart.findtext(".//g[@class='bar']/title").startswith("3 from ")


def test_a_chart_says_when_it_leaves_groups_out():
    chart = as_svg(Intervals("loss", [(str(n), n, n, n) for n in range(50)]))
    assert chart.get("aria-label") == "loss (the first 40 of 50)"
    assert len(chart.findall(".//g[@class='dot']")) == 40


@pytest.mark.filterwarnings("error")
def test_a_groups_name_stays_text_whatever_the_users_matplotlib_settings():
    names = [r"$\frac{$ and $5", "请求退款", "a\x00\ud800\nb", "#000004 xlink:"]
    with matplotlib.rc_context({"text.usetex": True}):
        chart = as_svg(Intervals("loss", [(name, 1, 0, 2) for name in names]))
    assert [name.text for name in chart.findall(".//g[@class='name']/text")] == names
