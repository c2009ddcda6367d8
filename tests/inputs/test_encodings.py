"""Text as Windows saves it in several languages."""

import json

import pyarrow.parquet as pq
import pytest

from prefixscore import UsageError
from prefixscore._inputs.formats.text import read_text
from prefixscore._table.rows import READ_ERROR
from tests.inputs.test_inputs import read
from tests.support import CASES

WESTERN = ["It\u2019s late", "I paid €5", "Die Größe stimmt nicht", "It is 20°C", "Não recebi"]
RUSSIAN = ["Где моя посылка?", "Деньги списали дважды"]
CHINESE = ["我的包裹在哪里", "我被扣了两次款"]
JAPANESE = ["荷物はどこですか", "二重に請求されました"]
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
        (JAPANESE, "cp932", "cp932"),
        (RUSSIAN, "utf-8-sig", None),
        *((CHINESE * 200, name, name) for name in ("utf-16", "utf-16-le", "utf-16-be")),
        (["hi 😊 there"] * 300, "utf-16", "utf-16"),
        (["plain"], "utf-16-le", "utf-16-le"),
    ],
)
def test_the_text_is_read_and_any_guess_but_utf_8_is_named(
    prompts, encoding, guess, tmp_path, caplog
):
    assert read(save(tmp_path / "in.csv", prompts, encoding))["prompt"].to_pylist() == prompts
    notes = [record.getMessage().split(".csv ")[1].split(".")[0] for record in caplog.records]
    assert notes == ([f"as {guess}"] if guess else [])


@pytest.mark.parametrize("damage", [b"\xff,[]\n", b"caf\xc3"])
def test_a_damaged_byte_in_utf_8_spoils_only_its_row(damage, tmp_path):
    file = save(tmp_path / "in.csv", ["Le café est très bon"] * 90, "utf-8")
    file.write_bytes(file.read_bytes() + damage)
    table = read(file)
    assert table["prompt"].to_pylist()[:90] == ["Le café est très bon"] * 90
    assert table[READ_ERROR].is_valid().to_pylist() == [False] * 90 + [True]


def test_a_russian_file_from_windows():
    file = CASES / "inputs" / "cyrillic.csv"
    for prompt in read(file)["prompt"].to_pylist():
        assert prompt in file.read_text("cp1251") and not prompt.isascii()


def test_the_flag_wins_for_every_file_and_a_resume_must_repeat_it(score, tmp_path, caplog):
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
