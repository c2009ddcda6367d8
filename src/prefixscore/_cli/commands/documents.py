import typer

from prefixscore._batch.options import JobOptions
from prefixscore._cli.batch import Input, Output, run_batch
from prefixscore._cli.flags import with_flags
from prefixscore._model import ModelOptions
from prefixscore.tasks import PairsTask, PerplexityTask, RerankTask


def register(app: typer.Typer) -> None:
    for command in (perplexity, pairs, rerank):
        app.command()(with_flags(command))


def perplexity(
    source: Input, output: Output, model: ModelOptions, task: PerplexityTask, job: JobOptions
) -> None:
    """Give the perplexity of each document, of any length."""
    run_batch(source, output, model, task, job)


def pairs(
    source: Input, output: Output, model: ModelOptions, task: PairsTask, job: JobOptions
) -> None:
    """Score each row's chosen and rejected reply, by log-probability or with a reward model."""
    run_batch(source, output, model, task, job)


def rerank(
    source: Input, output: Output, model: ModelOptions, task: RerankTask, job: JobOptions
) -> None:
    """Rank each row's documents by their relevance to its query."""
    run_batch(source, output, model, task, job)
