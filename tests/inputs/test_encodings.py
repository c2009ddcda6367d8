"""Text as Windows saves it in several languages."""

import csv
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from prefixscore import UsageError
from prefixscore._inputs.formats.text import read_text
from prefixscore._inputs.locations import parse_location
from prefixscore._inputs.options import InputOptions
from prefixscore._inputs.scan import scan_inputs
from prefixscore._table.rows import READ_ERROR
from prefixscore.tasks import ScoreTask
from tests.inputs.test_inputs import read
from tests.support import CASES

WESTERN = [
    "It\u2019s late",
    "I paid €5",
    "Die Größe stimmt nicht",
    "It is 20°C",
    "Não recebi",
]
RUSSIAN = ["Где моя посылка?", "Деньги списали дважды"]
CHINESE = ["我的包裹在哪里", "我被扣了两次款"]
JAPANESE = ["荷物はどこですか", "二重に請求されました"]
POLISH = ["Gdzie jest mój zwrot pieniędzy?", "Środki są źle naliczone"]
TURKISH = ["Kartımı kaybettim ve lütfen iptal edin", "İade ne zaman yapılır?"]  # noqa: RUF001
GREEK = ["Πού είναι το δέμα μου;", "Άλλαξα τον κωδικό μου"]
KOREAN = ["환불은 언제 되나요?", "똠얌꿍이 안 왔어요"]
TRADITIONAL = ["我的包裹在哪裡", "我被扣了兩次款"]
ODD = ["Где моя посылка? é", "cafÃ© â€™", "\x1b[0m ~{ +AGE-", "ok 😀"]


def save(path, prompts, encoding):
    rows = "".join(f'{prompt},"[""a""]"\r\n' for prompt in prompts)
    path.write_bytes(f"prompt,candidates\r\n{rows}".encode(encoding))
    return path


@pytest.mark.parametrize(
    ("prompts", "encoding", "guess"),
    [
        *(([text], "cp1252", "cp1252") for text in WESTERN),
        *(([text] * 3, "utf-8", None) for text in (*WESTERN, *ODD)),
        (["plain"] * 30_000 + WESTERN, "cp1252", "cp1252"),
        (["plain"] * 30_000 + RUSSIAN, "utf-8", None),
        (["plain"] * 30_000 + RUSSIAN, "cp1251", "cp1251"),
        (CHINESE, "gbk", "gb18030"),
        ([*JAPANESE * 150, "①の荷物"], "cp932", "cp932"),
        (["Où est le reçu de 5 € ?", "J'ai été débité deux fois"], "cp1252", "cp1252"),
        (POLISH, "cp1250", "cp1250"),
        (TURKISH, "cp1254", "cp1254"),
        (GREEK, "cp1253", "cp1253"),
        (KOREAN, "cp949", "cp949"),
        (TRADITIONAL, "cp950", "cp950"),
        (RUSSIAN, "utf-8-sig", None),
        *((CHINESE * 200, name, None) for name in ("utf-16", "utf-16-le", "utf-16-be")),
        (["hi 😊 there"] * 300, "utf-16", None),
        (["plain"], "utf-16-le", None),
    ],
)
def test_the_text_is_read_and_any_guess_is_named(prompts, encoding, guess, tmp_path, caplog):
    assert read(save(tmp_path / "in.csv", prompts, encoding))["prompt"].to_pylist() == prompts
    notes = [record.getMessage().split(".csv ")[1].split(".")[0] for record in caplog.records]
    assert len(notes) == bool(guess)
    for note in notes:  # several code pages may agree on a short text
        assert "".join(prompts).encode(note.removeprefix("as ")) == "".join(prompts).encode(guess)


@pytest.mark.parametrize("damage", [b"\xff,[]\n", b"caf\xc3"])
def test_a_damaged_byte_in_utf_8_spoils_only_its_row(damage, tmp_path):
    file = save(tmp_path / "in.csv", ["Le café est très bon"] * 90, "utf-8")
    file.write_bytes(file.read_bytes() + damage)
    table = read(file)
    assert table["prompt"].to_pylist()[:90] == ["Le café est très bon"] * 90
    assert table[READ_ERROR].is_valid().to_pylist() == [False] * 90 + [True]


@pytest.mark.parametrize(
    ("name", "encoding", "delimiter"),
    [
        ("inputs/cyrillic.csv", "cp1251", ","),
        ("faults/polish_cp1250.csv", "cp1250", ";"),
        ("faults/korean_cp949.csv", "cp949", ","),
        ("faults/excel_unicode_text.txt", "utf-16", "\t"),
    ],
)
def test_files_from_excel(name, encoding, delimiter):
    with open(CASES / name, encoding=encoding, newline="") as file:
        rows = list(csv.DictReader(file, delimiter=delimiter))
    task = ScoreTask(prompt_column="prompt" if "prompt" in rows[0] else "text", candidate=["a"])
    table = pa.concat_tables(scan_inputs(parse_location(str(CASES / name)), task).tables())
    assert table.select(list(rows[0])).to_pylist() == rows


def test_the_flag_leaves_a_utf_8_file_of_the_same_command_alone(score, tmp_path):
    labels = CASES / "faults/polish_labels_utf8.txt"
    flags = "--prompt-column=text", "--candidates-file", labels, "--encoding=cp1250", "--limit=1"
    assert score(CASES / "faults/polish_cp1250.csv", *flags).status == 0
    manifest = json.loads((tmp_path / "out" / "_manifest.json").read_text())
    assert manifest["settings"]["candidates"] == ["płatność", "zwrot", "hasło", "opłata"]
    assert pq.read_table(tmp_path / "out")["text"].to_pylist() == POLISH[:1]


def test_the_flag_is_only_for_the_files_of_a_folder_that_are_not_unicode(tmp_path):
    encodings = "cp1250", "utf-16", "utf-8", "utf-8-sig"
    for encoding in encodings:
        save(tmp_path / f"{encoding}.csv", POLISH, encoding)
    options = InputOptions(encoding="cp1250")
    inputs = scan_inputs(parse_location(str(tmp_path)), ScoreTask(), options=options)
    assert pa.concat_tables(inputs.tables())["prompt"].to_pylist() == POLISH * len(encodings)


def test_bytes_that_fit_no_encoding_are_refused(tmp_path):
    (tmp_path / "in.csv").write_bytes(b"prompt,candidates\n" + bytes(range(128, 256)) + bytes(99))
    with pytest.raises(
        UsageError, match=r"cannot tell the encoding of .*; name it with --encoding"
    ):
        read(tmp_path / "in.csv")


def test_the_flag_wins_over_the_guess_and_a_resume_must_repeat_it(score, tmp_path, caplog):
    (tmp_path / "in.jsonl").write_text('{"prompt": "Καλημέρα"}', "cp1253")
    (tmp_path / "labels.txt").write_text("\n".join(["καλή", "κακή"]), "cp1253")
    flags = [tmp_path / "in.jsonl", "--candidates-file", tmp_path / "labels.txt"]
    assert score(*flags, "--encoding", "windows-1253").status == 0 and not caplog.records
    assert pq.read_table(tmp_path / "out")["prompt"].to_pylist() == ["Καλημέρα"]
    manifest = json.loads((tmp_path / "out" / "_manifest.json").read_text())
    assert manifest["settings"]["candidates"] == ["καλή", "κακή"]
    assert score(*flags, "--encoding", "cp1253").status == 0
    assert "was 'cp1253' and is now 'cp1251'" in score(*flags, "--encoding", "cp1251").err


@pytest.mark.parametrize(
    ("encoding", "message"),
    [("klingon", "not a text encoding"), ("zip", "not a text encoding"), ("utf8", "not utf-8")],
)
def test_a_wrong_encoding_is_named(encoding, message, tmp_path):
    with pytest.raises(UsageError, match=message):
        read_text(str(save(tmp_path / "in.csv", RUSSIAN, "cp1251")), encoding)
