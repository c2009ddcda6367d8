"""The commands that run a task over rows. Each one's flags are its task's options."""

from dataclasses import dataclass
from typing import Any

import typer

from prefixscore import tasks
from prefixscore._batch.options import JobOptions, job_options_of
from prefixscore._cli.batch import Input, Output, run_batch
from prefixscore._cli.flags import with_flags
from prefixscore._model import ModelOptions
from prefixscore._options import option

_COMMANDS: dict[type[tasks.Task[Any]], str] = {
    tasks.ScoreTask: "Score each row's candidates after its prompt.",
    tasks.DecideTask: "Answer each row's typed questions about its state.",
    tasks.PerplexityTask: "Give the perplexity of each document, of any length.",
    tasks.PairsTask: (
        "Score each row's chosen and rejected reply, by log-probability or with a reward model."
    ),
    tasks.RerankTask: "Rank each row's documents by their relevance to its query.",
    tasks.LossTask: "Give the model's loss on each row's response, after its instruction.",
    tasks.AudioLossTask: "Give an OmniVoice checkpoint's loss on each row's masked audio tokens.",
}
_SAMPLES: dict[type[tasks.Task[Any]], str] = {
    tasks.InstructionSamplesTask: "Tokenise instruction rows, with labels on the response alone.",
    tasks.AudioSamplesTask: (
        "Draw a masked sample from each row of audio tokens, in OmniVoice's format."
    ),
}


@dataclass(frozen=True)
class TokenizerOptions:
    tokenizer: str = option(help="A Hugging Face Hub name, or a folder.")
    revision: str | None = option(None, help="The tokenizer's branch, tag or commit on the Hub.")
    trust_remote_code: bool = option(False, help="Allow its repository to run its code.")


def register(app: typer.Typer) -> None:
    for task, description in _COMMANDS.items():
        command = with_flags(run_batch, task=task, job=job_options_of(task))
        app.command(task.name, help=description)(command)
    samples = typer.Typer(help="Turn rows into training tensors.", no_args_is_help=True)
    for task, description in _SAMPLES.items():
        name = task.name.removeprefix("samples ")
        samples.command(name, help=description)(with_flags(_run_samples, task=task))
    app.add_typer(samples, name="samples")


def _run_samples(
    source: Input, output: Output, given: TokenizerOptions, task: tasks.Task[Any], job: JobOptions
) -> None:
    """On the CPU, so that the job takes no GPU from a cluster that has some."""
    trust = given.trust_remote_code
    model = ModelOptions(given.tokenizer, given.revision, trust_remote_code=trust, device="cpu")
    run_batch(source, output, model, task, job)
