"""The label file, after all that crashes, spreadsheets and other processes do to it."""

import csv
import io
import os
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from bbda.errors import InputError
from bbda.files.label_files import labels_by_digest
from bbda.files.label_log import Answer, LabelLog

FILE = Path("mine.csv")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def answer(number, label):
    return Answer(f'=é, "{number}".png', label, f"{number + 10:064x}".replace("0", "c"))


def test_the_last_answer_stands_and_each_image_has_one_row():
    chance, expected = random.Random(0), {}
    for _ in range(60):
        given = answer(chance.randrange(5), chance.choice(["", "猫", "=1+1", 'a, "b"']))
        LabelLog(FILE).record([given])
        expected[given.digest] = given.label
        assert labels_by_digest(FILE) == {key: name for key, name in expected.items() if name}
    rows = list(csv.DictReader(FILE.read_text(encoding="utf-8").splitlines()))
    assert len(rows) == 5 and not any(cell[:1] == "=" for row in rows for cell in row.values())


def test_a_row_typed_at_the_end_needs_no_hash_and_no_line_break():
    LabelLog(FILE).record([answer(1, "cat")])
    FILE.write_bytes(FILE.read_bytes() + b"typed.png,dog")
    assert [row.label for row in LabelLog(FILE).rows()] == ["cat", "dog"]
    LabelLog(FILE).record([answer(2, "emu")])
    assert [row.label for row in LabelLog(FILE).rows()] == ["cat", "dog", "emu"]


def test_a_write_that_fails_leaves_the_file_as_it_was(monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    LabelLog(FILE).record([answer(1, "cat")])
    before = FILE.read_bytes()
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"mine\.csv"):
        LabelLog(FILE).record([answer(2, "dog")])
    assert FILE.read_bytes() == before


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "cp1252", "utf-16"])
@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize("titles", ["path label sha256", "notes sha256 label path"])
def test_a_file_that_a_spreadsheet_saved_takes_more_answers(encoding, delimiter, titles):
    first, second, text = answer(1, "café"), answer(2, "猫"), io.StringIO()
    row = {"path": "a.png", "label": first.label, "sha256": first.digest, "notes": "blurred"}
    writer = csv.DictWriter(text, titles.split(), delimiter=delimiter, extrasaction="ignore")
    writer.writeheader()
    writer.writerow(row)
    FILE.write_bytes(text.getvalue().rstrip().encode(encoding))
    LabelLog(FILE).record([second])
    assert labels_by_digest(FILE) == {first.digest: "café", second.digest: "猫"}
    LabelLog(FILE).record([first._replace(label="tea")])
    assert labels_by_digest(FILE)[first.digest] == "tea"
    assert ("blurred" in FILE.read_text(encoding="utf-8")) == ("notes" in titles)


def test_writers_with_locks_of_their_own_lose_nothing():
    def write(numbers):
        for label in ("first", "second"):
            for number in numbers:
                LabelLog(FILE).record([Answer(f"{number}.png", label, f"{number:064x}")])

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write, [range(15), range(15, 30)]))
    assert list(labels_by_digest(FILE).values()) == ["second"] * 30


@pytest.mark.parametrize(
    "text", ["path,label,review\na.png,cat,x\n", "a.png 1\n", '{"a.png": "x"}']
)
def test_a_file_of_another_kind_is_left_alone(text):
    FILE.write_text(text)
    with pytest.raises(InputError, match="--labels"):
        LabelLog(FILE).record([answer(1, "cat")])
    assert FILE.read_text() == text
