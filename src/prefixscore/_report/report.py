"""The `report` command's work, for one job or several."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from prefixscore._errors import UsageError
from prefixscore._report.compare.comparison import GoldConflict, check_comparable, compare
from prefixscore._report.compare.lending import with_gold_of
from prefixscore._report.figures import FORMAT_VERSION, Figures, ReportOptions, figures_of
from prefixscore._report.finished import FinishedJob
from prefixscore._report.show.comparison_sections import comparison_sections, side_by_side
from prefixscore._report.show.job_sections import job_sections, overview
from prefixscore._report.show.sections import Section


def report(outputs: Sequence[str], options: ReportOptions) -> tuple[Figures, list[Section]]:
    first, *others = map(FinishedJob.open, outputs)
    if others:
        for other in others:
            check_comparable(first, other)
        with _with_gold([first, *others], options) as jobs:
            return _report_all(jobs, options)
    if options.gold_from:
        raise UsageError("--gold-from needs two jobs or more")
    job = first.judged_by(**options.gold)
    figures = figures_of(job, options)
    return figures, [overview(job, figures), *job_sections(figures, options.rows)]


def _report_all(jobs: list[FinishedJob], options: ReportOptions) -> tuple[Figures, list[Section]]:
    """Each later job is compared with the first."""
    first, *others = jobs
    found = [figures_of(job, options) for job in jobs]
    try:
        compared = [compare(first, other, by=options.by, shown=options.rows) for other in others]
    except GoldConflict as conflict:
        compared = [
            compare(first, other, by=options.by, shown=options.rows, by_gold=False)
            | ({"gold_conflict": conflict.example} if other.name == conflict.job else {})
            for other in others
        ]
        jobs = [job.only_counted() for job in jobs]  # at least one of their accuracies is wrong
        found = [figures_of(job, options) for job in jobs]
    sections = [overview(job, own, jobs) for job, own in zip(jobs, found, strict=True)]
    sections += side_by_side(found, compared)
    for other, own in zip(others, compared, strict=True):
        sections += comparison_sections(own, first.name, other.name, is_alone=len(others) == 1)
    paired = {"comparison": compared[0]} if len(others) == 1 else {"comparisons": compared}
    return {"format_version": FORMAT_VERSION, "jobs": found, **paired}, sections


@contextmanager
def _with_gold(jobs: list[FinishedJob], options: ReportOptions) -> Iterator[list[FinishedJob]]:
    """Each job has the flags' gold or its own, unless it has none or `--gold-from` says so."""
    owners = [n for n, job in enumerate(jobs) if options.gold_column or job.has_gold]
    if options.gold_from:
        if (chosen := _job_named(options.gold_from, jobs)) not in owners:
            raise UsageError(f"{jobs[chosen].name} has no gold for --gold-from to take")
        owners = [chosen]
    judged = {n: jobs[n].judged_by(**options.gold) for n in owners or range(len(jobs))}
    with ExitStack() as loans:
        yield [
            judged.get(n) or loans.enter_context(with_gold_of(judged[owners[0]], job))
            for n, job in enumerate(jobs)
        ]


def _job_named(name: str, jobs: list[FinishedJob]) -> int:
    places = {job.name.rstrip("/"): n for n, job in enumerate(jobs)} | {"first": 0, "second": 1}
    if (place := places.get(name.rstrip("/"))) is None:
        raise UsageError(f"--gold-from takes first, second or one of the OUTPUTs, not {name!r}")
    return place
