from dataclasses import dataclass

import typer

from prefixscore._batch.options import JobOptions
from prefixscore._cli.batch import Input, Output, SettingsFile, run_batch
from prefixscore._cli.flags import with_flags
from prefixscore._model import ModelOptions
from prefixscore._options import option
from prefixscore.tasks._audio.settings_file import with_settings
from prefixscore.tasks._audio.task import AudioSamplesTask
from prefixscore.tasks._instruction.task import InstructionSamplesTask


@dataclass(frozen=True)
class TokenizerOptions:
    tokenizer: str = option(help="A Hugging Face Hub name, or a folder.")
    revision: str | None = option(None, help="The tokenizer's branch, tag or commit on the Hub.")
    trust_remote_code: bool = option(False, help="Allow its repository to run its code.")

    def as_model(self) -> ModelOptions:
        """On the CPU, so that the job takes no GPU from a cluster that has some."""
        return ModelOptions(
            self.tokenizer, self.revision, trust_remote_code=self.trust_remote_code, device="cpu"
        )


def register(app: typer.Typer) -> None:
    samples = typer.Typer(help="Turn rows into training tensors.", no_args_is_help=True)
    samples.command()(with_flags(instruction))
    samples.command()(with_flags(audio))
    app.add_typer(samples, name="samples")


def instruction(
    source: Input,
    output: Output,
    tokenizer: TokenizerOptions,
    task: InstructionSamplesTask,
    job: JobOptions,
) -> None:
    """Tokenise instruction rows, with labels on the response alone."""
    run_batch(source, output, tokenizer.as_model(), task, job)


def audio(
    source: Input,
    output: Output,
    tokenizer: TokenizerOptions,
    task: AudioSamplesTask,
    job: JobOptions,
    settings: SettingsFile = None,
) -> None:
    """Draw a masked sample from each row of audio tokens, in OmniVoice's format."""
    run_batch(
        source, output, tokenizer.as_model(), with_settings(task, settings, job.encoding), job
    )
