"""The `report` command's work, for one job or two."""

from prefixscore._batch.summary import FORMAT_VERSION
from prefixscore._report.comparison import check_comparable, compare
from prefixscore._report.figures import Figures, ReportOptions, figures_of
from prefixscore._report.finished import FinishedJob
from prefixscore._report.sections import Section, comparison_sections, job_sections, overview


def report(output: str, other: str | None, options: ReportOptions) -> tuple[Figures, list[Section]]:
    jobs = [FinishedJob.open(name) for name in (output, other) if name is not None]
    if len(jobs) == 2:
        check_comparable(*jobs)
    lender = next((job for job in jobs if job.gold_column), jobs[0])
    jobs = [_with_gold(job, job if job.gold_column else lender, options) for job in jobs]

    found = [figures_of(job, options) for job in jobs]
    if len(jobs) == 1:
        [(figures, lines, _)] = found
        return figures, list(job_sections(figures, lines, options.rows))
    judged = all("accuracy" in figures["metrics"] for figures, _, _ in found)
    first, second = (settled for _, _, settled in found)
    compared = compare(first, second, judged=judged, by=options.by, shown=options.rows)
    sections = [
        *(overview(figures, lines) for figures, lines, _ in found),
        *comparison_sections(compared),
    ]
    both = {"jobs": [figures for figures, _, _ in found], "comparison": compared}
    return {"format_version": FORMAT_VERSION, **both}, sections


def _with_gold(job: FinishedJob, owner: FinishedJob, options: ReportOptions) -> FinishedJob:
    """The flags' gold, or else that which `owner` ran with."""
    column, gold_format = owner.gold_column, getattr(owner.task, "gold_format", None)
    if options.gold_column not in (None, column):
        column, gold_format = options.gold_column, gold_format and "auto"
    return job.judged_by(column, options.gold_format or gold_format)
