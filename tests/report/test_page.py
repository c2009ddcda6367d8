import pytest

from tests.report.conftest import HTML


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
    assert len(charts) == (1 if compared else 3)
    for chart in charts:
        frame = chart.bounding_box()
        dots = [dot.bounding_box() for dot in chart.locator("circle").all()]
        assert dots and all(0 <= dot["x"] - frame["x"] <= frame["width"] for dot in dots)
        assert all(0 <= dot["y"] - frame["y"] <= frame["height"] for dot in dots)
    accuracy = page.locator("dt:text-is('Accuracy') + dd").first.text_content()
    assert accuracy in run.out
