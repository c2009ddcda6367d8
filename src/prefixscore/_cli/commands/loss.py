import typer

from prefixscore._batch.options import JobOptions
from prefixscore._cli.batch import Input, Output, SettingsFile, run_batch
from prefixscore._cli.flags import with_flags
from prefixscore._model import ModelOptions
from prefixscore.tasks._audio.loss import AudioLossTask
from prefixscore.tasks._audio.settings_file import with_settings
from prefixscore.tasks._instruction.loss import LossTask


def register(app: typer.Typer) -> None:
    app.command()(with_flags(loss))
    app.command()(with_flags(audio_loss))


def loss(
    source: Input, output: Output, model: ModelOptions, task: LossTask, job: JobOptions
) -> None:
    """Give the model's loss on each row's response, after its instruction."""
    run_batch(source, output, model, task, job)


def audio_loss(
    source: Input,
    output: Output,
    model: ModelOptions,
    task: AudioLossTask,
    job: JobOptions,
    settings: SettingsFile = None,
) -> None:
    """Give an OmniVoice checkpoint's loss on each row's masked audio tokens."""
    run_batch(source, output, model, with_settings(task, settings, job.encoding), job)
