"""The commands that run a model over rows. Each one's flags are its task's options."""

from typing import Any

import typer

from prefixscore import tasks
from prefixscore._batch.options import JobOptions
from prefixscore._cli.batch import Input, Output, SettingsFile, run_batch
from prefixscore._cli.flags import with_flags
from prefixscore._model import ModelOptions
from prefixscore.tasks._audio.settings_file import with_settings

_COMMANDS: dict[str, tuple[type[tasks.Task[Any]], str]] = {
    "score": (tasks.ScoreTask, "Score each row's candidates after its prompt."),
    "decide": (tasks.DecideTask, "Answer each row's typed questions about its state."),
    "perplexity": (tasks.PerplexityTask, "Give the perplexity of each document, of any length."),
    "pairs": (
        tasks.PairsTask,
        "Score each row's chosen and rejected reply, by log-probability or with a reward model.",
    ),
    "rerank": (tasks.RerankTask, "Rank each row's documents by their relevance to its query."),
    "loss": (
        tasks.LossTask,
        "Give the model's loss on each row's response, after its instruction.",
    ),
}


def register(app: typer.Typer) -> None:
    for name, (task, description) in _COMMANDS.items():
        app.command(name, help=description)(with_flags(run_batch, task=task))
    app.command()(with_flags(audio_loss))


def audio_loss(
    source: Input,
    output: Output,
    model: ModelOptions,
    task: tasks.AudioLossTask,
    job: JobOptions,
    settings: SettingsFile = None,
) -> None:
    """Give an OmniVoice checkpoint's loss on each row's masked audio tokens."""
    run_batch(source, output, model, with_settings(task, settings, job.encoding), job)
