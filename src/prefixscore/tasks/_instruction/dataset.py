import os
import warnings
from collections import Counter
from typing import Any

import torch
from torch.utils.data import Dataset

from prefixscore._errors import RowError
from prefixscore._inputs.locations import parse_location
from prefixscore._inputs.options import InputOptions
from prefixscore._inputs.scan import scan_inputs
from prefixscore._model.model import tokenizer_only
from prefixscore._table.run import prepared_rows
from prefixscore.tasks._instruction.sample import InstructionSample
from prefixscore.tasks._instruction.task import InstructionSamplesTask


class InstructionDataset(Dataset[dict[str, torch.Tensor]]):
    """The `input_ids`, `attention_mask` and `labels` of each instruction row at `path`.

    `path` is any INPUT of the command line, and `tokenizer` a transformers tokenizer, a Hub name
    or a folder. The other arguments are the flags of `prefixscore samples instruction`.

    A bad row is left out with a warning, and listed in `errors`. It raises `RowError` if `strict`
    is set or no row is good. An empty or unusable file raises `UsageError`.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        tokenizer: Any,
        max_length: int = InstructionSamplesTask.max_length,
        *,
        strict: bool = False,
        encoding: str | None = None,
        split: str | None = None,
        **options: Any,
    ) -> None:
        task = InstructionSamplesTask(
            max_length=max_length,
            column_prefix="__prefixscore_",  # nothing is written, so no name may be in the way
            **options,
        )
        reading = InputOptions(encoding=encoding, split=split)
        inputs = scan_inputs(parse_location(os.fspath(path)), task, options=reading)
        task = task.for_columns(inputs.schema.names)
        task.check(model := tokenizer_only(tokenizer))
        self._samples: list[InstructionSample] = []
        self.errors: dict[int, str] = {}
        """Why each bad row was left out, by its number among all the rows, from 0."""
        samples = (one for table in inputs.tables() for one in prepared_rows(task, model, table))
        for number, sample in enumerate(samples):
            if isinstance(sample, RowError):
                self.errors[number] = str(sample)
            else:
                self._samples.append(sample)

        if self.errors:
            number, first = next(iter(self.errors.items()))
            counts = f"{len(self.errors):,} of {len(self.errors) + len(self):,}"
            if strict or not self._samples:
                raise RowError(f"{first} (row {number} of {path}; {counts} rows are bad)")
            message = f"{counts} rows of {path} are left out, such as row {number}: {first}"
            warnings.warn(message, stacklevel=2)
        causes = Counter(text.partition(":")[0] for s in self._samples for text in s.warnings)
        for cause, count in causes.items():
            warnings.warn(f"{cause} in {count:,} of the rows of {path}", stacklevel=2)

    def __len__(self) -> int:
        return len(self._samples)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        return {name: torch.from_numpy(ids) for name, ids in self._samples[index].padded().items()}
