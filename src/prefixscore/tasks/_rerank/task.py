"""The rerank task: how relevant is each document to the query?"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from prefixscore._engine.paths import Fan, joint_cost
from prefixscore._engine.ragged import Tokens
from prefixscore._errors import NOT_FINITE, RowError, UsageError, each, or_raise
from prefixscore._model import Model
from prefixscore._options import option
from prefixscore._table.cells import as_text
from prefixscore._table.chat_task import ChatTask
from prefixscore._table.rows import parse_list, read_rows
from prefixscore._table.task import Result, Row
from prefixscore._text import rule
from prefixscore._text.template import Template
from prefixscore.tasks._rerank.cross_encoder import CrossEncoder, read_cross_encoder, sigmoid
from prefixscore.tasks._rerank.quality import judge, quality_lines, quality_metrics

PROMPT = (
    "Say whether the document answers the query.\n\n"
    "Query: {query}\n\nDocument: {document}\n\nDoes the document answer the query, yes or no?"
)


@dataclass(frozen=True, slots=True)
class Query:
    fans: list[Fan]
    """For each document: its path or, on a plain language model, its prompt with yes and no."""
    warnings: tuple[str, ...]

    @property
    def size(self) -> int:
        return sum(fan.size for fan in self.fans)


@dataclass(frozen=True, kw_only=True)
class RerankTask(ChatTask[Query]):
    """Adds `relevance` and `ranking` to rows of a query and its documents."""

    name = "rerank"

    query_column: str = option("query", help="The column that holds the query.")
    documents_column: str = option("documents", help="The column that holds the documents.")
    template: str | None = option(None, help="The prompt, with {query} and {document} in it.")
    instruction: str | None = option(None, help="In place of a CrossEncoder's default prompt.")
    chat: bool = option(False, help="Ask a plain language model through its chat template.")
    truncate: Literal["right"] | None = option(None, help="Cut the end of a long document.")
    gold_column: str | None = option(None, help="Each document's grade, or the relevant index.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not {"query", "document"} <= set(self._template.columns):
            raise UsageError("--template needs both {query} and {document}")
        if not self.chat and (flags := self._chat_flags()):
            raise UsageError(f"{flags[0]} needs --chat")

    @cached_property
    def _template(self) -> Template:
        return Template(self.template or PROMPT + "\nAnswer:" * (not self.chat))

    def required_columns(self) -> list[tuple[str, ...]]:
        others = [name for name in self._template.columns if name not in ("query", "document")]
        names = self.query_column, self.documents_column, *others, self.gold_column
        return [(name,) for name in names if name]

    def prompt_columns(self) -> list[str]:
        before = self._template.columns[: self._template.columns.index("document")]
        return [self.query_column if name == "query" else name for name in before] or [
            self.query_column
        ]

    def result_fields(self) -> list[pa.Field]:
        return list(
            pa.schema({"relevance": pa.list_(pa.float64()), "ranking": pa.list_(pa.int32())})
        )

    def identity(self) -> dict[str, Any]:
        settings = super().identity()
        del settings["gold_column"]  # it changes only the summary
        return settings

    def check(self, model: Model) -> None:
        if not model.is_classifier:
            super().check(model)
        encoder = self._cross_encoder(model)
        if self.chat and encoder:
            raise UsageError(f"{model.options.model} is a reranker, so it takes no --chat")
        if self.instruction is not None and (self.template or not encoder):
            raise UsageError("--instruction is for a reranker's own prompt; write it in --template")
        if self.chat:
            self._check_template(model)

    def load(self, model: Model) -> None:
        _ = model.classifier if model.is_classifier else model.engine

    def prepare(self, model: Model, rows: Iterable[Row]) -> Iterator[Query | RowError]:
        return each(partial(self._query, model), rows)

    def run(self, model: Model, rows: Sequence[Query]) -> Iterator[Result | RowError]:
        fans, encoder = [fan for row in rows for fan in row.fans], self._cross_encoder(model)
        if not encoder:
            values = model.engine.score(fans).totals().reshape(-1, 2) @ [1, -1]
            error = model.drift.of_totals(fans[0].branches.lengths.sum())
        elif model.is_classifier:
            values, error = model.classifier(fans), np.array(model.classifier.drift)
        else:
            logits = model.engine.last_logits(fans, encoder.logit_tokens)
            values = logits @ [1, -1][: logits.shape[1]]
            error = model.drift.of_totals(logits.shape[1])
        each_row = np.split(values, np.cumsum([len(row.fans) for row in rows]))
        activation = encoder.activation if encoder else sigmoid
        as_row = partial(_as_row, activation, partial(model.drift.close_call, errors=error))
        return each(lambda both: as_row(*both), zip(rows, each_row, strict=False))

    def cost(self, rows: Sequence[Query]) -> int:
        return joint_cost([fan for row in rows for fan in row.fans])

    def tally(self, table: pa.Table) -> Counter[str]:
        tally: Counter[str] = Counter()
        if self.gold_column:
            ranking = self.column_prefix + "ranking"
            for row in read_rows(table, [self.gold_column, ranking]):
                tally.update(judge(row.get(self.gold_column), row[ranking]))
        return tally

    def metrics(self, totals: Counter[str]) -> dict[str, float]:
        return quality_metrics(totals)

    def report(self, totals: Counter[str]) -> list[tuple[str, str]]:
        return quality_lines(totals, self.gold_column) if self.gold_column else []

    def _cross_encoder(self, model: Model) -> CrossEncoder | None:
        found = model.keep(CrossEncoder, lambda: read_cross_encoder(model))
        if found and self.instruction is not None:
            return replace(found, instruction=self.instruction)
        return found

    def _query(self, model: Model, row: Row) -> Query:
        query = as_text(row[self.query_column], "query")
        tokenizer, context = model.tokenizer, model.limits.context
        tokenizer.refuse_huge(query, context, "the query")
        fans, cuts = [], []
        for number, whole in enumerate(_documents(row[self.documents_column])):
            if not self.truncate:
                tokenizer.refuse_huge(whole, context, f"document {number}")
            document = whole[: (tokenizer.excess(whole, context) or [None])[0]]
            fan = self._fan(model, row, query, document)
            while context and (excess := fan.longest - context) > 0:
                if not (self.truncate and document):
                    sizes = f"{fan.longest} tokens, but the model's context is {context}"
                    raise RowError(f"too long: with document {number} the prompt has {sizes}")
                document = tokenizer.without_last(document, excess)
                fan = self._fan(model, row, query, document)
            rule.check_tokens(fan, model.limits)
            fans.append(fan)
            cuts += [str(number)] * (len(document) < len(whole))
        warning = f"truncated: the end was cut from document {', '.join(cuts)}"
        return Query(fans, (warning,) if cuts else ())

    def _fan(self, model: Model, row: Row, query: str, document: str) -> Fan:
        tokenizer, encoder = model.tokenizer, self._cross_encoder(model)
        prompt = self._template.render({**row, "query": query, "document": document})
        if encoder:
            path: Tokens
            if self.template:
                path = np.append(tokenizer.with_bos(*tokenizer.encode([prompt])), tokenizer.closing)
            else:
                path = encoder.tokens(tokenizer, query, document)
            if not len(path):
                raise RowError("empty text: the query and a document have no tokens")
            return model.classified([path])[0] if model.is_classifier else Fan.to_last(path)
        if self.chat:
            prompt = self._chat(model).slot([{"role": "user", "content": prompt}]).prompt
        space = "" if self.chat or prompt[-1:].isspace() else " "
        asked = rule.TextRow(prompt, (f"{space}yes", f"{space}no"))
        return or_raise(*rule.encode_rows(tokenizer, [asked])).fan


def _documents(cell: Any) -> list[str]:
    documents = parse_list(cell, "documents") if isinstance(cell, str) and cell.strip() else cell
    documents = documents.tolist() if hasattr(documents, "tolist") else documents
    if not documents:
        raise RowError("no documents")
    if not isinstance(documents, list | tuple):
        raise RowError(f"bad documents: expected a list, not {type(documents).__name__}")
    return [as_text(document, "document") for document in documents]


def _as_row(
    activation: Callable[[np.ndarray], np.ndarray],
    close_call: Callable[[np.ndarray], tuple[str, ...]],
    row: Query,
    values: np.ndarray,
) -> Result:
    if not np.isfinite(values).all():
        raise RowError(f"non-finite score: {NOT_FINITE}")
    # By the values themselves, since a sigmoid rounds large ones to 1.
    ranking = np.argsort(-values, kind="stable").tolist()
    warnings = row.warnings + close_call(values)
    return {"relevance": activation(values).tolist(), "ranking": ranking, "warnings": warnings}
