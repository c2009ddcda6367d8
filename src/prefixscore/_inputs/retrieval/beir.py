"""A row for each query of a run, with the texts of its documents and all its judgements.

The scan reads the corpus once, and notes where the run's documents are. Rows are then made a block
at a time, each from one more pass that keeps only its own documents. Unlike seeking, that also
suits a corpus that is compressed or in an object store.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from prefixscore._errors import UsageError
from prefixscore._inputs.formats.shard import Shard, Wanted
from prefixscore._inputs.layouts import Layout
from prefixscore._inputs.locations import COMPRESSIONS, InputFile, Location, parse_location
from prefixscore._inputs.options import InputOptions, RetrievalOptions
from prefixscore._inputs.retrieval.records import Record, Records
from prefixscore._inputs.retrieval.trec import Qrels, read_qrels, read_run
from prefixscore._inputs.splits import chosen_splits
from prefixscore._labels.trec import DOCUMENT_IDS, JUDGEMENTS, QRELS, QUERY_ID

_USUAL_DEPTH = 100
_CHARACTERS_HELD, _CHARACTERS_IN_A_TABLE = 128 << 20, 4 << 20
_LIKE_A_RECORD = 256  # what holding one costs beside its text
_TEXTS = pa.list_(pa.string())
_SCHEMA = pa.schema(
    {QUERY_ID: pa.string(), "query": pa.string(), DOCUMENT_IDS: _TEXTS, "documents": _TEXTS}
)


@dataclass(frozen=True)
class _Files:
    corpus: Location
    queries: Location
    run: Location
    qrels: list[Location]

    @property
    def all(self) -> list[Location]:
        return [self.corpus, self.queries, self.run, *self.qrels]


class _Query(NamedTuple):
    record: Record
    documents: np.ndarray
    """Their numbers in the corpus, in the run's order."""
    size: int
    grades: dict[str, int] | None


@dataclass(frozen=True, kw_only=True, eq=False)
class BenchmarkShard(Shard):
    files: _Files
    depth: int
    corpus: Records
    queries: list[_Query]

    def described(self) -> dict[str, Any]:
        return super().described() | {"files": list(map(str, self.files.all)), "depth": self.depth}

    def read(self, location: Location, start: int) -> Iterator[pa.Table]:
        for block in _up_to(_CHARACTERS_HELD, self.queries[start:]):
            numbers = {number for query in block for number in query.documents.tolist()}
            held = dict(self.corpus.numbered(numbers))
            for some in _up_to(_CHARACTERS_IN_A_TABLE, block):
                yield pa.Table.from_pylist([_row(query, held) for query in some], self.schema)
            held.clear()


def benchmark_layout(source: Location, options: InputOptions | None) -> Layout | None:
    """None unless a run is given."""
    if not isinstance(options, RetrievalOptions):
        return None
    inside = {} if source.info().is_file else _children(source)
    corpus, queries = (_named(name, inside) for name in ("corpus.jsonl", "queries.jsonl"))
    if options.run is None:
        if corpus and queries:
            raise UsageError(f"{source} is a BEIR folder; name the run to rerank with --run")
        return None
    if not (corpus and queries):
        lacking = "queries.jsonl" if corpus else "corpus.jsonl"
        raise UsageError(f"with --run, INPUT is a BEIR folder, but {source} has no {lacking}")
    given = options.qrels
    qrels = [parse_location(given)] if given else _own_qrels(source / "qrels", options.split)
    files = _Files(corpus, queries, parse_location(options.run), qrels)
    scan = partial(_scan, files, options.depth or _USUAL_DEPTH)
    return Layout([InputFile(source)], is_split=True, joined=(scan, files.all))


def _children(folder: Location) -> dict[str, Location]:
    names = sorted(info.base_name for info in folder.children() if info.is_file)
    return {name: folder / name for name in names if not name.startswith((".", "_"))}


def _named(name: str, files: dict[str, Location]) -> Location | None:
    found = [files[name + end] for end in ("", *COMPRESSIONS) if name + end in files]
    return found[0] if found else None


def _own_qrels(folder: Location, split: str | None) -> list[Location]:
    splits: dict[str, list[Location]] = {}
    for name, file in _children(folder).items():
        splits.setdefault(name.partition(".")[0], []).append(file)
    chosen = chosen_splits(split, splits, folder) if splits or split else []
    return [file for name in chosen for file in splits[name]]


def _scan(files: _Files, depth: int, _: Location, wanted: Wanted) -> Shard:
    limit = wanted.limit
    wanted = replace(wanted, split=None, limit=None, required=[("_id", "id"), ("text",)])
    run, qrels = read_run(files.run, depth, wanted), read_qrels(files.qrels, wanted)
    if files.qrels and not run.keys() & qrels.keys():
        raise UsageError(
            f"{files.qrels[0]} judges none of the queries of {files.run}, such as "
            f"{next(iter(run))!r}; choose other judgements with --split or --qrels"
        )
    notes = list(_notes(run, qrels))
    run = dict(islice(run.items(), limit))

    def asks_for_query(query: str) -> str:
        line = min(hit.line for hit in run[query].values())
        return f"line {line} of {files.run} has the query {query!r}"

    def asks_for_document(document: str) -> str:
        return f"line {lines[document]} of {files.run} has the document {document!r}"

    asked = Records.of(files.queries, wanted, titled=False)
    numbers = {place.number for place in asked.locate(run, asks_for_query).values()}
    records = {record.id: record for _, record in asked.numbered(numbers)}
    lines = {document: hit.line for hits in run.values() for document, hit in hits.items()}
    corpus = Records.of(files.corpus, wanted, titled=True)
    places, queries = corpus.locate(lines, asks_for_document), []
    for name, hits in run.items():
        own = [places[document] for document in hits]
        size = sum(place.size + _LIKE_A_RECORD for place in own)
        documents = np.array([place.number for place in own])
        queries.append(_Query(records[name], documents, size, qrels.get(name)))
    notes += [*asked.notes, *corpus.notes]
    return BenchmarkShard(
        rows=len(queries),
        schema=_SCHEMA.append(pa.field(QRELS, JUDGEMENTS)) if files.qrels else _SCHEMA,
        decoded_bytes=sum(query.size for query in queries),
        encoding=corpus.texts.encoding,
        notes=tuple(note.replace("{", "{{").replace("}", "}}") for note in notes),
        files=files,
        depth=depth,
        corpus=corpus,
        queries=queries,
    )


def _notes(run: dict[str, Any], qrels: Qrels) -> Iterator[str]:
    """Why a figure may differ from a published one."""
    if missed := len(qrels.keys() - run.keys()):
        yield (
            f"The run lacks {missed:,} of the {len(qrels):,} judged queries. As in trec_eval, the "
            "figures leave those out."
        )
    if own := sum(query in hits for query, hits in run.items()):
        yield (
            f"The run gives {own:,} of its queries the document with the query's own id. BEIR's "
            "figures for ArguAna and Quora leave such lines out; these keep them."
        )


def _up_to(characters: int, queries: list[_Query]) -> Iterator[list[_Query]]:
    first = size = 0
    for end, query in enumerate(queries, 1):
        if (size := size + query.size) >= characters or end == len(queries):
            yield queries[first:end]
            first, size = end, 0


def _row(query: _Query, held: dict[int, Record]) -> dict[str, Any]:
    ids, texts = zip(*map(held.__getitem__, query.documents.tolist()), strict=True)
    row = dict(zip(_SCHEMA.names, (*query.record, ids, texts), strict=True))
    return row | {QRELS: query.grades and list(query.grades.items())}
