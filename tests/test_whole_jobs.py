"""Runs the worked jobs of the docs, and compares what they print with their pages."""

import re
import subprocess

import pytest

from tests.support import ROOT
from tests.test_tutorial import assert_shown, commands_in


@pytest.mark.parametrize(
    ("page", "heading"),
    [
        ("export.md", "# Exporting a job"),
        ("retrieval.md", "# Retrieval benchmarks"),
        ("scoring.md", "## Varying the prompt"),
        ("documents.md", "### Each word's surprisal"),
    ],
)
def test_a_job_prints_what_its_page_shows(page, heading, cli, tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    monkeypatch.chdir(tmp_path)
    section = (ROOT / "docs" / page).read_text("utf-8").partition(f"{heading}\n")[2]
    for words, shown in commands_in(re.search(r"```console\n(.*?)```", section, re.DOTALL)[1]):
        if words[0] == "prefixscore":
            done = cli(*words[1:], *["--no-ray"] * ("--model" in words))
            assert done.status == 0, done.err
            assert_shown(done.out, shown)
        else:
            assert_shown(subprocess.check_output(words, text=True), shown)
