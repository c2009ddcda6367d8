from dataclasses import dataclass
from typing import Any

from prefixscore._inputs.options import InputOptions, RetrievalOptions
from prefixscore._model.options import GPUS_PER_ACTOR_HELP, check_gpu_share
from prefixscore._options import option
from prefixscore._table.task import Task
from prefixscore.tasks import RerankTask


@dataclass(frozen=True)
class JobOptions(InputOptions):
    overwrite: bool = option(False, help="Start afresh, removing what prefixscore wrote to OUTPUT.")
    strict: bool = option(False, help="Exit with 1 if any row fails.")
    preview: bool = option(False, help="Show a few rows as the model will see them, and stop.")
    group_prefixes: bool = option(
        False, help="Sort the rows by prompt first, so that those with the same start share it."
    )
    no_ray: bool = option(False, help="Run in this process, without Ray.")
    actors: int | None = option(
        None, minimum=1, help="Model replicas. Default: one a GPU, or one for every 8 CPUs."
    )
    gpus_per_actor: float | None = option(None, minimum=0, help=GPUS_PER_ACTOR_HELP)
    rows_per_part: int | None = option(
        None,
        minimum=1,
        help="Rows in each output file. Default: 32 to 4096 on a CPU, seconds of work on a GPU.",
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_gpu_share(self.gpus_per_actor)


@dataclass(frozen=True)
class RerankJobOptions(RetrievalOptions, JobOptions):
    pass


def job_options_of(task: type[Task[Any]]) -> type[JobOptions]:
    return RerankJobOptions if issubclass(task, RerankTask) else JobOptions
