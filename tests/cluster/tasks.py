"""A task for tests of the pool itself. Its actors start in half the time of a model's."""

from dataclasses import dataclass
from types import SimpleNamespace

import pyarrow as pa

from prefixscore.tasks import Task


@dataclass(frozen=True, kw_only=True)
class CopyIds(Task):
    """Loads neither the model nor its tokenizer. A subclass acts in `visit`."""

    def visit(self, number):
        """Called in the actor, with each row's id."""

    def load(self, model):
        pass

    def required_columns(self):
        return [("id",)]

    def result_fields(self):
        return [pa.field("copy", pa.int64())]

    def prepare(self, model, rows):
        return [SimpleNamespace(id=row["id"], size=1) for row in rows]

    def run(self, model, rows):
        for row in rows:
            self.visit(row.id)
        return [{"copy": row.id} for row in rows]
