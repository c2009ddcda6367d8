import duckdb
import polars
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers.processors import TemplateProcessing
from torch.utils.data import DataLoader

from prefixscore import RowError, UsageError
from prefixscore._errors import or_raise
from prefixscore._model.model import tokenizer_only
from prefixscore.samples import InstructionDataset
from prefixscore.tasks import InstructionSamplesTask
from tests.support import tiny_module, tiny_tokenizer
from tests.tasks.support import INSTRUCTIONS, read_output, write_rows

HF = tiny_tokenizer()
PROMPT = "### Instruction:\nSay it\n\n### Response:\n"
ROW = {"instruction": "Say it", "response": "yes or no"}


def sample(row, hf=HF, **options):
    """The texts of the prompt and of the labels, the tensors, and the warnings."""
    made = or_raise(*InstructionSamplesTask(**options).prepare(tokenizer_only(hf), [row]))
    tensors = made.padded()
    ids, labelled = tensors["input_ids"], tensors["labels"] != -100
    assert (tensors["labels"][labelled] == ids[labelled]).all()
    prompt = ids[(tensors["attention_mask"] == 1) & ~labelled]
    return hf.decode(prompt), hf.decode(ids[labelled]), tensors, made.warnings


@given(st.text(max_size=20), st.text(min_size=1, max_size=20))
def test_the_labels_hold_the_whole_response_and_no_text_is_lost(instruction, response):
    prompt, labels, tensors, _ = sample({"instruction": instruction, "response": response})
    assert prompt + labels == f"### Instruction:\n{instruction}\n\n### Response:\n{response}"
    assert labels.endswith(response)
    assert {len(tensor) for tensor in tensors.values()} == {512}


def test_a_token_that_spans_the_join_is_labelled():
    assert len(HF.encode(" the")) == 1
    row = {"text": "about th", "response": "e parcel"}
    assert sample(row, template="{text}")[:2] == ("about", " the parcel")


def test_a_tokenizer_that_pads_left_and_appends_eos_changes_nothing():
    awkward = tiny_tokenizer()
    awkward.pad_token, awkward.padding_side, awkward.truncation_side = "<|end|>", "left", "left"
    awkward.backend_tokenizer.post_processor = TemplateProcessing(
        single="$A <|end|>", special_tokens=[("<|end|>", 0)]
    )
    assert awkward.encode("a")[-1] == 0
    prompt, labels, tensors, _ = sample(ROW, awkward, max_length=64)
    assert (prompt, labels) == (PROMPT, "yes or no")
    length = len(HF.encode(PROMPT + "yes or no"))
    assert tensors["attention_mask"].tolist() == [1] * length + [0] * (64 - length)


@pytest.mark.parametrize("response", ["yes", "yes<|end|>"])
def test_eos_is_labelled_once_though_it_is_also_the_padding(response):
    _, labels, tensors, _ = sample(ROW | {"response": response}, append_eos=True)
    assert labels == "yes<|end|>"
    assert tensors["input_ids"][-1] == HF.eos_token_id


def test_a_cut_response_warns_and_gets_no_eos():
    length = len(HF.encode(PROMPT))
    _, labels, _, [warning] = sample(ROW, max_length=length + 1, append_eos=True)
    assert labels and "yes".startswith(labels)
    assert warning.startswith("response cut")
    with pytest.raises(RowError, match=f"no labels: the prompt has {length} tokens"):
        sample(ROW, max_length=length)


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        ({"input": "{x}"}, {}, "### Instruction:\nSay it\n\n### Input:\n{x}\n\n### Response:\n"),
        ({"input": " "}, {}, PROMPT),
        ({"input": None}, {}, PROMPT),
        ({"input": "now"}, {"template": "{instruction} {input}\n"}, "Say it now\n"),
        ({"input": None}, {"template": "{instruction}{input}\n"}, "Say it\n"),
        ({"system": "Hi"}, {"template": "{system} {instruction}\n"}, "Hi Say it\n"),
        (
            {"system": "Hi", "history": "[['a', 'b']]"},
            {},
            "Hi\n\n### Instruction:\na\n\n### Response:\nb\n\n" + PROMPT,
        ),
        ({"input": "Say it"}, {"instruction_column": "input"}, PROMPT),
    ],
)
def test_the_columns_beside_the_instruction_are_used(cells, options, expected):
    prompt, labels, _, warnings = sample(ROW | cells, **options)
    assert (prompt, labels, warnings) == (expected, "yes or no", ())


@pytest.mark.parametrize("column", ["input", "system", "history"])
def test_a_template_that_leaves_a_column_out_warns(column):
    [warning] = sample(ROW | {column: "now"}, template="{instruction}:")[3]
    assert warning.startswith(f"{column} not used")


def test_the_command_and_the_dataset_give_the_same_tensors(cli, tiny_model, tmp_path):
    bad = [{"instruction": "a", "response": ""}, {"response": "a"}, ROW | {"response": ["a"]}]
    source = write_rows(
        tmp_path / "in.jsonl", [*INSTRUCTIONS, {"instruction": "6 * 7", "output": 42}, *bad]
    )
    flags = "--tokenizer", tiny_model, "--max-length", 96, "--no-ray"
    assert cli("samples", "instruction", source, tmp_path / "out", *flags).status == 0
    rows = read_output(tmp_path / "out")
    causes = [row["error"] and row["error"].partition(":")[0] for row in rows]
    assert causes == [None] * 4 + ["empty response", "null instruction", "bad response"]

    with pytest.warns(UserWarning, match="3 of 7 rows .* row 4: empty response"):
        dataset = InstructionDataset(source, tiny_model, 96)
    assert dataset.errors == {number: rows[number]["error"] for number in (4, 5, 6)}
    for item, row in zip(dataset, rows[:4], strict=True):
        assert list(item) == ["input_ids", "attention_mask", "labels"]
        assert all(item[name].tolist() == row[name] for name in item)
    with pytest.raises(RowError, match="empty response"):
        InstructionDataset(source, HF, strict=True)

    parts, labels = f"{tmp_path}/out/*.parquet", [row["labels"] for row in rows]
    assert polars.read_parquet(parts)["labels"].to_list() == labels
    assert [row[0] for row in duckdb.sql(f"select labels from '{parts}'").fetchall()] == labels


def test_a_tokenizer_alone_is_enough_and_a_labels_column_is_kept(cli, tmp_path):
    HF.save_pretrained(tmp_path / "tokenizer")
    source = write_rows(tmp_path / "in.parquet", [ROW | {"labels": "mine"}])
    command = "samples", "instruction", source, tmp_path / "out", "--no-ray"
    command += "--tokenizer", tmp_path / "tokenizer"
    refused = cli(*command)
    assert refused.status == 2 and "--column-prefix" in refused.err
    assert cli(*command, "--column-prefix", "sft_").status == 0
    [row] = read_output(tmp_path / "out")
    assert row["labels"] == "mine"
    assert row["sft_labels"] == InstructionDataset(source, HF)[0]["labels"].tolist()


def test_a_dataset_is_never_empty(tmp_path):
    with pytest.raises(UsageError, match="no rows"):
        InstructionDataset(write_rows(tmp_path / "empty.jsonl", []), HF)
    with pytest.raises(RowError, match="no labels"):
        InstructionDataset(write_rows(tmp_path / "long.jsonl", [ROW]), HF, 8)


def test_a_model_learns_from_the_dataset(tmp_path):
    dataset = InstructionDataset(write_rows(tmp_path / "in.parquet", INSTRUCTIONS), HF, 96)
    module = tiny_module().train()
    optimizer = torch.optim.AdamW(module.parameters(), lr=0.01)
    losses = []
    for _ in range(12):
        for batch in DataLoader(dataset, batch_size=3, shuffle=True):
            loss = module(**batch).loss
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
    assert losses[-1] < losses[0] / 2
