"""`rerank --run` on made-up benchmarks, against trec_eval's own code."""

import gzip
import json
import pickle
import random
from statistics import fmean

import pyarrow as pa
import pytest
import pytrec_eval
from hypothesis import given, settings
from hypothesis import strategies as st

from prefixscore import UsageError
from prefixscore._inputs.locations import parse_location
from prefixscore._inputs.options import RetrievalOptions
from prefixscore._inputs.retrieval import beir
from prefixscore._inputs.scan import RowReader, scan_inputs
from prefixscore._labels.trec import trec_figures, trec_order
from prefixscore.tasks import RerankTask
from tests.support import TEXT
from tests.tasks.support import read_output, write_rows

DRAW = random.Random(0)
TEXTS = [" ".join(DRAW.choices(TEXT.split(), k=4)) for _ in range(9)]  # twins tie
CORPUS = [{"_id": f"d{n}", "title": "Late" * (n % 2), "text": TEXTS[n % 9]} for n in range(40)]
QUERIES = [{"_id": f"q{n}", "text": f"Is it {n}?", "metadata": {}} for n in range(7)]
RUN = {
    f"q{n}": {f"d{d}": DRAW.randrange(6) / 2 for d in DRAW.sample(range(40), 30)} for n in range(6)
}
QRELS = {
    f"q{n}": {f"d{d}": DRAW.randint(-1, 3) for d in DRAW.sample(range(44), 14)}
    for n in (0, 1, 2, 3, 6)
}
QRELS["q4"] = {"d1": 0}


def by_trec_eval(qrels, run):
    found = pytrec_eval.RelevanceEvaluator(qrels, {"ndcg_cut.10", "recip_rank"}).evaluate(run)
    return [fmean(own[name] for own in found.values()) for name in ("ndcg_cut_10", "recip_rank")]


def top(scores, depth):
    return dict(sorted(scores.items(), key=lambda hit: hit[::-1], reverse=True)[:depth])


def judgements(form):
    return "".join(form.format(q, d, g) for q, own in QRELS.items() for d, g in own.items())


def write_benchmark(folder):
    (folder / "qrels").mkdir(parents=True)
    write_rows(folder / "corpus.jsonl", CORPUS)
    write_rows(folder / "queries.jsonl", QUERIES)
    header = "query-id\tcorpus-id\tscore\n"
    (folder / "qrels/test.tsv").write_text(header + judgements("{}\t{}\t{}\n"))
    lines = [f"{q} Q0 {d} 1 {score} bm25\n" for q, own in RUN.items() for d, score in own.items()]
    (folder / "run.trec").write_text("".join(lines))
    return folder


@pytest.fixture
def folder(tmp_path):
    return write_benchmark(tmp_path / "beir")


def scan(folder, **options):
    options = RetrievalOptions(**{"run": str(folder / "run.trec")} | options)
    return scan_inputs(parse_location(str(folder)), RerankTask(), options=options)


def rows(folder, **options):
    return pa.concat_tables(scan(folder, **options).tables()).to_pylist()


@settings(max_examples=200)
@given(
    st.dictionaries(st.sampled_from("abcdefghijklmnoéZ"), st.integers(-1, 3), min_size=1),
    st.dictionaries(
        st.sampled_from("abcdefghijklmnoéZ"),
        st.sampled_from([-1.5, 0.0, 0.5, 1 - 1e-9, 1.0, 1 + 1e-6]),
        min_size=1,
    ),
)
def test_the_figures_are_trec_evals(grades, scores):
    grades = grades | {"missed": 0}  # trec_eval needs one grade that is not negative
    ids, values = list(scores), list(scores.values())
    expected = pytest.approx(by_trec_eval({"q": grades}, {"q": scores}))
    found = trec_figures(grades, ids, values)
    assert [found["ndcg_at_10"], found["mrr"]] == expected
    found = trec_figures(grades, [ids[n] for n in trec_order(ids, values)], [0] * len(ids))
    assert [found["first_stage_ndcg_at_10"], found["first_stage_mrr"]] == expected


def test_a_benchmark_is_one_command(cli, tiny_model, folder, tmp_path, caplog):
    flags = "--model", tiny_model, "--no-ray", "--run", folder / "run.trec", "--rows-per-part=4"
    command = "rerank", folder, tmp_path / "out", *flags, "--template={query} {document}"
    done, found = cli(*command, "--depth=12"), read_output(tmp_path / "out")
    first = {query: top(scores, 12) for query, scores in RUN.items()}
    assert {row["query_id"]: row["document_ids"] for row in found} == {
        q: list(d) for q, d in first.items()
    }
    ours = {r["query_id"]: dict(zip(r["document_ids"], r["relevance"], strict=True)) for r in found}
    assert any(len(set(own.values())) < len(own) for own in ours.values())
    names = "ndcg_at_10", "mrr", "first_stage_ndcg_at_10", "first_stage_mrr", "judged"
    figures = *by_trec_eval(QRELS, ours), *by_trec_eval(QRELS, first), 5
    expected = pytest.approx(dict(zip(names, figures, strict=True)))
    assert json.loads((tmp_path / "out/_summary.json").read_text())["metrics"] == expected
    assert f"{figures[0]:.4f} as trec_eval gives it" in done.out
    assert "1 with no judgements" in done.out and "lacks 1 of the 6 judged" in caplog.text

    report = json.loads(cli("report", tmp_path / "out", "--json").out)
    assert report["metrics"] == expected and report["values"]["name"] == "nDCG@10"
    assert report["values"]["mean"] == pytest.approx(figures[0])

    (tmp_path / "out/part-00001.parquet").unlink()
    assert "4 of these in an earlier run" in cli(*command, "--depth=12").out
    assert "the depth of" in cli(*command).err
    write_rows(folder / "corpus.jsonl", [row | {"title": "New"} for row in CORPUS])
    assert "has changed" in cli(*command, "--depth=12").err


def test_rows_are_joined_as_beir_joins_them_a_block_at_a_time(folder, monkeypatch):
    expected = rows(folder)
    texts = {row["_id"]: f"{row['title']} {row['text']}".strip() for row in CORPUS}
    for row, query in zip(expected, QUERIES, strict=False):
        assert row["query"] == query["text"] and len(row["documents"]) == 30
        assert row["documents"] == [texts[name] for name in row["document_ids"]]
    assert {one["document_id"]: one["grade"] for one in expected[0]["qrels"]} == QRELS["q0"]

    monkeypatch.setattr(beir, "_CHARACTERS_HELD", 10_000)
    monkeypatch.setattr(beir, "_CHARACTERS_IN_A_TABLE", 1)
    assert TEXTS[0].encode() not in (sent := pickle.dumps(scan(folder)))
    assert RowReader(pickle.loads(sent)).read(range(1, 6)).to_pylist() == expected[1:]
    assert rows(folder, limit=2) == expected[:2]
    assert all(row == expected[row["source_row"]] for row in rows(folder, sample=3))
    assert scan(folder, sample=3, depth=7).files[0].shard.described()["depth"] == 7


def test_the_files_may_be_saved_in_other_ways(folder, caplog):
    expected, run = rows(folder, depth=5), folder / "run.trec"
    (trec := folder / "qrels.txt").write_text(judgements("{} 0  {} {}\r\n"), "utf-16")
    assert rows(folder, depth=5, qrels=str(trec)) == expected
    trec.write_text("Score;Query_ID;corpus id\n" + judgements('{2}.0;"{0}";{1}\n'))
    assert rows(folder, depth=5, qrels=str(trec)) == expected
    run.write_text("\n\n".join(sorted(run.read_text().splitlines(), key=lambda line: line[3:])))
    shouted = [
        {"ID": r["_id"], "Title": f"{r['title']} ".lstrip() or None, "Text": r["text"]}
        for r in CORPUS
    ]
    corpus = write_rows(folder / "corpus.jsonl", [*shouted, shouted[0], {"text": "No id"}])
    (folder / "corpus.jsonl.gz").write_bytes(gzip.compress(corpus.read_bytes()))
    corpus.unlink()
    found = {row["query_id"]: row["documents"] for row in rows(folder, depth=5)}
    assert found == {row["query_id"]: row["documents"] for row in expected}
    assert "1 of its records cannot be read (line 42 has no _id)" in caplog.text


def test_the_judgements_are_one_split_or_none(folder, caplog):
    (folder / "qrels/train.tsv").write_text("query-id\tcorpus-id\tscore\nq9\td1\t1\n")
    with pytest.raises(UsageError, match=r"several splits \(test, train\)"):
        scan(folder)
    with pytest.raises(UsageError, match=r"train.tsv judges none of the queries"):
        scan(folder, split="train")
    assert rows(folder, split="test") == rows(folder, split="all")
    (folder / "qrels").rename(folder / "elsewhere")
    write_rows(folder / "corpus.jsonl", [{"_id": 1, "text": "Same"}])
    write_rows(folder / "queries.jsonl", [{"_id": "1", "text": "Same"}])
    (folder / "run.trec").write_text("1 Q0 1 1 1 a")
    assert "qrels" not in rows(folder)[0] and "the query's own id" in caplog.text


@pytest.mark.parametrize(
    ("file", "line", "message"),
    [
        ("run.trec", "q1 Q0 d1 1 0.5", "line 181 of .*run.trec is not QUERY Q0 .*'q1 Q0 d1 1 0.5'"),
        ("run.trec", "q1 Q0 d1 1 0,5 a", "line 181 of .*run.trec is not"),
        ("run.trec", "q1 Q0 d1 1 nan a", "line 181 of .*run.trec is not"),
        ("run.trec", "q6 Q0 d1 1 2 a\nq6 Q0 d1 2 1 a", "lines 181 and 182 of .* 'd1' to the query"),
        ("run.trec", "q1 Q0 d99 1 9 a", "line 181 .* document 'd99', but .*corpus.jsonl does not"),
        ("run.trec", "q9 Q0 d1 1 9 a", "line 181 .* query 'q9', but .*queries.jsonl does not"),
        ("qrels/test.tsv", "q1\td1\thigh", "line 73 of .*test.tsv is not .*'q1 d1 high'"),
        ("qrels/test.tsv", "q1\td1\t0.5", "line 73 of .* whole number"),
        ("qrels/test.tsv", "q1\t\t1", "line 73 of"),
        ("qrels/test.tsv", "q4\td1\t2", "line 73 of .* 'd1' 2 .* an earlier line grades it 0"),
        ("corpus.jsonl", '{"_id": "d1", "text": "New"}', "line 41 of .* repeats the id 'd1'"),
    ],
)
def test_a_bad_line_is_named(file, line, message, folder):
    (folder / file).write_text((folder / file).read_text() + line)
    with pytest.raises(UsageError, match=message):
        scan(folder)


def test_other_mistakes_are_named(folder):
    (trec := folder / "qrels.txt").write_text("q1 0 d1 1\nq1 0 2\n")
    for options, message in [
        ({"qrels": str(trec)}, "line 2 of .*qrels.txt is not QUERY 0 DOCUMENT GRADE"),
        ({"run": None}, "is a BEIR folder; name the run to rerank with --run"),
        ({"run": None, "depth": 5}, "--depth needs --run"),
        ({"run": str(folder / "none")}, "none: there is no such file"),
        ({"format": "csv"}, "--format cannot be used with --run"),
        ({"qrels": str(trec), "split": "test"}, "which --qrels replaces"),
        ({"split": "dev"}, "has no split 'dev'; it has test"),
    ]:
        with pytest.raises(UsageError, match=message):
            scan(folder, **options)
    corpus = folder / "corpus.jsonl"
    corpus.write_text(corpus.read_text().replace('"d7",', '"d7"'))
    with pytest.raises(UsageError, match=r"'d7', but .*\(malformed JSON: line 8"):
        scan(folder)
    corpus.unlink()
    with pytest.raises(UsageError, match=r"has no corpus\.jsonl"):
        scan(folder)
