"""The `report` command's work, for one job or two."""

from collections.abc import Iterator
from contextlib import contextmanager

from prefixscore._errors import UsageError
from prefixscore._report.compare.comparison import GoldConflict, check_comparable, compare
from prefixscore._report.compare.lending import with_gold_of
from prefixscore._report.figures import FORMAT_VERSION, Figures, ReportOptions, figures_of
from prefixscore._report.finished import FinishedJob
from prefixscore._report.show.comparison_sections import comparison_sections
from prefixscore._report.show.job_sections import job_sections, overview
from prefixscore._report.show.sections import Section


def report(output: str, other: str | None, options: ReportOptions) -> tuple[Figures, list[Section]]:
    if other is not None:
        first, second = FinishedJob.open(output), FinishedJob.open(other)
        check_comparable(first, second)
        with _with_gold([first, second], options) as jobs:
            return _report_both(jobs, options)
    if options.gold_from:
        raise UsageError("--gold-from needs two jobs")
    job = FinishedJob.open(output).judged_by(**options.gold)
    figures = figures_of(job, options)
    return figures, [overview(job, figures), *job_sections(figures, options.rows)]


def _report_both(jobs: list[FinishedJob], options: ReportOptions) -> tuple[Figures, list[Section]]:
    found = [figures_of(job, options) for job in jobs]
    try:
        compared = compare(*jobs, by=options.by, shown=options.rows)
    except GoldConflict as conflict:
        compared = compare(*jobs, by=options.by, shown=options.rows, by_gold=False)
        compared["gold_conflict"] = conflict.example
        jobs = [job.only_counted() for job in jobs]  # at least one of their accuracies is wrong
        found = [figures_of(job, options) for job in jobs]
    sections = [*map(overview, jobs, found, jobs[::-1])]
    sections += comparison_sections(compared, [job.name for job in jobs])
    return {"format_version": FORMAT_VERSION, "jobs": found, "comparison": compared}, sections


@contextmanager
def _with_gold(jobs: list[FinishedJob], options: ReportOptions) -> Iterator[list[FinishedJob]]:
    """Each job has the flags' gold or its own, unless it has none or `--gold-from` says so."""
    owners = [n for n, job in enumerate(jobs) if options.gold_column or job.has_gold]
    if options.gold_from:
        if (chosen := ("first", "second").index(options.gold_from)) not in owners:
            raise UsageError(f"{jobs[chosen].name} has no gold for --gold-from to take")
        owners = [chosen]
    if len(owners) != 1:
        yield [job.judged_by(**options.gold) for job in jobs]
        return
    lender = jobs[owners[0]].judged_by(**options.gold)
    with with_gold_of(lender, jobs[1 - owners[0]]) as borrower:
        yield [borrower, lender] if owners[0] else [lender, borrower]
