"""The rerank task: how relevant is each document to the query?"""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice, tee
from typing import Any, Literal, Self, cast

import numpy as np
import pyarrow as pa

from prefixscore._engine.trie.fans import Fan
from prefixscore._engine.trie.pairs import Pair
from prefixscore._errors import RowError, UsageError, check_finite, each, or_raise
from prefixscore._labels.gold_task import WITH_GOLD, GoldTask, tally_readings
from prefixscore._labels.ranking import (
    figures_of,
    grade_readings,
    quality_lines,
    quality_metrics,
)
from prefixscore._labels.trec import DOCUMENT_IDS, QRELS, judgements_in, trec_figures
from prefixscore._model import Model
from prefixscore._options import option
from prefixscore._table.cells import as_text
from prefixscore._table.rows import list_in, read_rows
from prefixscore._table.task import Result, Row
from prefixscore._text import rule
from prefixscore._text.template import Template
from prefixscore.tasks._rerank.cross_encoder import (
    CrossEncoder,
    Joined,
    read_cross_encoder,
    sigmoid,
)

_INSTRUCTION = "Say whether the document answers the query."
_PROMPT = "Query: {query}\n\nDocument: {document}\n\nDoes the document answer the query, yes or no?"
_DOCUMENTS_AT_ONCE = 32
_Judge = Callable[[Any], dict[str, float]]


@dataclass(frozen=True, slots=True)
class Query:
    fans: list[Fan]
    """For each document: its path or, on a plain language model, its prompt with yes and no."""
    warnings: tuple[str, ...]

    @property
    def size(self) -> int:
        return sum(fan.size for fan in self.fans)


@dataclass(frozen=True, kw_only=True)
class RerankTask(GoldTask[Query]):
    """Adds `relevance` and `ranking` to rows of a query and its documents."""

    name = "rerank"
    _takes_classifier = True

    query_column: str = option("query", help="The column that holds the query.")
    documents_column: str = option("documents", help="The column that holds the documents.")
    template: str | None = option(None, help="The prompt, with {query} and {document} in it.")
    instruction: str | None = option(None, help="In place of the prompt's own instruction.")
    chat: bool = option(False, help="Ask a plain language model through its chat template.")
    truncate: Literal["right"] | None = option(None, help="Cut the end of a long document.")
    max_length: int | None = option(
        None, minimum=1, help="The most tokens in a document's whole prompt. Default: the context."
    )
    gold_column: str | None = option(None, help="Each document's grade, or the relevant one.")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not {"query", "document"} <= set(self._template.columns):
            raise UsageError("--template needs both {query} and {document}")
        if self.instruction is not None and self.template is not None:
            raise UsageError("--template replaces the whole prompt, so write --instruction in it")
        if not self.chat and (flags := self._chat_flags()):
            raise UsageError(f"{flags[0]} needs --chat")

    @cached_property
    def _template(self) -> Template:
        if self.template is not None:
            return Template(self.template)
        instruction = _INSTRUCTION if self.instruction is None else self.instruction
        opening = instruction.replace("{", "{{").replace("}", "}}") + "\n\n" * bool(instruction)
        return Template(opening + _PROMPT + "\nAnswer:" * (not self.chat))

    def required_columns(self) -> list[tuple[str, ...]]:
        others = [name for name in self._template.columns if name not in ("query", "document")]
        names = self.query_column, self.documents_column, *others, self.gold_column
        return [(name,) for name in names if name]

    def prompt_columns(self) -> list[str]:
        before = self._template.columns[: self._template.columns.index("document")]
        return [self.query_column if name == "query" else name for name in before] or [
            self.query_column
        ]

    def for_columns(self, names: Collection[str]) -> Self:
        """A benchmark's rows bring their own judgements."""
        is_benchmark = not self.gold_column and QRELS in names and DOCUMENT_IDS in names
        return replace(self, gold_column=QRELS) if is_benchmark else self

    def result_fields(self) -> list[pa.Field]:
        return list(
            pa.schema({"relevance": pa.list_(pa.float64()), "ranking": pa.list_(pa.int32())})
        )

    def check(self, model: Model) -> None:
        if not model.kind.is_encoder:
            super().check(model)
        encoder = self._cross_encoder(model)
        if self.chat and encoder:
            raise UsageError(f"{model.checkpoint.name} is a reranker, so it takes no --chat")
        if self.chat:
            self._check_template(model)

    def load(self, model: Model) -> None:
        if model.kind.is_encoder:
            _ = model.encoder
        else:
            super().load(model)

    def cost(self, rows: Sequence[Query]) -> int:
        is_unshared = bool(rows) and isinstance(rows[0].fans[0], Pair)
        return sum(row.size for row in rows) if is_unshared else super().cost(rows)

    def prepare(self, model: Model, rows: Iterable[Row]) -> Iterator[Query | RowError]:
        return each(partial(self._query, model), rows)

    def run(self, model: Model, rows: Sequence[Query]) -> Iterator[Result | RowError]:
        fans, encoder = [fan for row in rows for fan in row.fans], self._cross_encoder(model)
        if not encoder:
            values = model.engine.score(fans).totals().reshape(-1, 2) @ [1, -1]
            error = model.drift.of_totals(fans[0].branches.lengths.sum())
        elif model.kind.is_encoder:
            values, error = model.encoder(cast(list[Pair], fans)), np.array(model.drift.token)
        elif model.kind.is_classifier:
            values, error = model.classifier(fans), np.array(model.classifier.drift)
        else:
            logits = model.engine.last_logits(fans, encoder.logit_tokens)
            values = logits @ [1, -1][: logits.shape[1]]
            error = model.drift.of_totals(logits.shape[1])
        activation = encoder.activation if encoder else sigmoid

        def result(row: Query, own: np.ndarray) -> Result:
            check_finite(own)
            return {
                "logits": own,  # the table leaves them out
                "relevance": activation(own).tolist(),
                # By the logits, since a sigmoid rounds large ones to 1.
                "ranking": np.argsort(-own, kind="stable").tolist(),
                "warnings": row.warnings + model.drift.close_call(own, error),
            }

        return each(result, rows, np.split(values, np.cumsum([len(row.fans) for row in rows])[:-1]))

    def tally(self, table: pa.Table) -> Counter[str]:
        tally: Counter[str] = Counter()
        for group, found, judge in self._graded(table):
            tally[WITH_GOLD] += 1
            tally.update(tally_readings(group, found, judge))
        return tally

    def ndcgs(self, table: pa.Table) -> Iterator[float | None]:
        """For each good row of an output, once the task is settled. None if it is not judged."""
        for group, found, judge in self._graded(table):
            grades = self._settled_reading(group, found)
            yield judge(grades)["ndcg_at_10"] if grades else None

    def metrics(self, totals: Counter[str]) -> dict[str, float]:
        return quality_metrics(self.verdict(totals))

    def report(self, totals: Counter[str]) -> list[tuple[str, str]]:
        is_judged = self.gold_column or totals[WITH_GOLD]  # `for_columns` may have found some
        return quality_lines(self.verdict(totals), self.gold_column or QRELS) if is_judged else []

    def _graded(self, table: pa.Table) -> Iterator[tuple[str, Mapping[str, Any], _Judge]]:
        """For each row: its gold's group, the gold in each format, and what gives its figures."""
        if not (gold := self.gold_column):
            return
        relevance = self.column_prefix + "relevance"
        for row in read_rows(table, [gold, self.documents_column, DOCUMENT_IDS, relevance]):
            ids, own = row.get(DOCUMENT_IDS), row[relevance]
            if (
                isinstance(ids, list)
                and len(ids) == len(own)
                and (grades := judgements_in(row.get(gold)))
            ):
                yield QRELS, {"flags": grades}, partial(trec_figures, given=ids, relevance=own)
            else:
                documents = _documents(row[self.documents_column])
                found = grade_readings(row.get(gold), documents, self.gold_labels)
                yield *found, partial(figures_of, relevance=own)

    def _cross_encoder(self, model: Model) -> CrossEncoder | None:
        found = model.keep(CrossEncoder, lambda: read_cross_encoder(model))
        if found and self.instruction is not None:
            found = replace(found, instruction=self.instruction)
        if found and self.max_length and self.max_length < (found.max_length or 0):
            found = replace(found, max_length=None)
        return found

    def _query(self, model: Model, row: Row) -> Query:
        query = as_text(row[self.query_column], "query")
        tokenizer, context = model.tokenizer, model.limits.context
        tokenizer.refuse_huge(query, context, "the query")
        encoder = self._cross_encoder(model)
        own_length = encoder.max_length if encoder else None
        limit = min(filter(None, [context, own_length, self.max_length]), default=None)
        whose = "the model's context" if limit == context else "the limit"
        may_cut = self.truncate or own_length
        keeps_end = bool(own_length) and tokenizer.hf.truncation_side == "left"
        documents, fans, cuts = _documents(row[self.documents_column]), {}, []

        def bounded(number: int) -> str:
            whole = documents[number]
            if not may_cut:
                tokenizer.refuse_huge(whole, context, f"document {number}")
            if found := tokenizer.excess(whole, limit, at_end=keeps_end):
                return whole[-found[0] :] if keeps_end else whole[: found[0]]
            return whole

        # The longest first, so that a row with one too long is refused before much work is done.
        order = sorted(range(len(documents)), key=lambda number: -len(documents[number]))
        texts, again = tee(map(bounded, order))
        tried = self._fans(model, row, query, again)
        for number, document, (fan, was_cut) in zip(order, texts, tried, strict=True):
            while limit and (excess := fan.longest - limit) > 0:
                if not (may_cut and document):
                    sizes = f"{fan.longest} tokens, but {whose} is {limit}"
                    raise RowError(f"too long: with document {number} the prompt has {sizes}")
                document = tokenizer.without_last(document, excess)
                [(fan, _)] = self._fans(model, row, query, iter([document]))
            rule.check_tokens(fan, model.limits)
            fans[number] = fan
            cuts += [number] * (was_cut or len(document) < len(documents[number]))
        what = f"the reranker's own limit of {limit} tokens cut the prompt of"
        warning = f"truncated: {what if own_length else 'the end was cut from'} document "
        warnings = (warning + ", ".join(map(str, sorted(cuts))),) if cuts else ()
        return Query([fans[number] for number in range(len(documents))], warnings)

    def _fans(
        self, model: Model, row: Row, query: str, documents: Iterator[str]
    ) -> Iterator[tuple[Fan, bool]]:
        """Each document's, and whether the checkpoint's own limit cut it."""
        tokenizer, encoder = model.tokenizer, self._cross_encoder(model)
        if encoder and self.template is None:
            while some := list(islice(documents, _DOCUMENTS_AT_ONCE)):
                yield from (
                    (_path(model, one), one.cut) for one in encoder.joined(tokenizer, query, some)
                )
            return
        for document in documents:
            prompt = self._template.render({**row, "query": query, "document": document})
            if encoder:
                opened = tokenizer.with_bos(*tokenizer.encode([prompt]))
                yield _path(model, Joined(np.append(opened, tokenizer.closing))), False
            else:
                yield self._yes_or_no(model, prompt), False

    def _yes_or_no(self, model: Model, prompt: str) -> Fan:
        if self.chat:
            prompt = self._chat(model).slot([{"role": "user", "content": prompt}]).prompt
        space = "" if self.chat or prompt[-1:].isspace() else " "
        asked = rule.TextRow(prompt, (f"{space}yes", f"{space}no"))
        return or_raise(*rule.encode_rows(model.tokenizer, [asked])).fan


def _path(model: Model, joined: Joined) -> Fan:
    if not len(joined.tokens):
        raise RowError("empty text: the query and a document have no tokens")
    if model.kind.is_encoder:
        return Pair.of(joined.tokens, joined.types)
    if model.kind.is_classifier:
        return model.classified([joined.tokens])[0]
    return Fan.to_last(joined.tokens)


def _documents(cell: Any) -> list[str]:
    return [as_text(document, "document") for document in list_in(cell, "documents")]
