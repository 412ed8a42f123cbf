"""Which files of a source are read, and in which encoding."""

import json

import pytest
from datasets import Dataset, DatasetDict, load_from_disk
from pydantic import ValidationError

from pipeline.core.errors import UsageError
from pipeline.io.text import read_text
from tests.support.reading import read


def rows(name, count):
    return Dataset.from_list([{"text": f"{name} {index}"} for index in range(count)])


def texts(source, **options):
    found, stats = read(source, "text", **options)
    return [row["text"] for row in found], stats.notices


def test_a_saved_dataset_gives_the_current_shards_of_one_split(tmp_path):
    DatasetDict(train=rows("train", 2), test=rows("test", 1)).save_to_disk(tmp_path / "splits")
    rows("mapped", 1).save_to_disk(tmp_path / "mapped")
    load_from_disk(tmp_path / "mapped").map(lambda row: {"text": row["text"].upper()})
    rows("old", 4).save_to_disk(tmp_path / "resaved", num_shards=2)
    rows("new", 1).save_to_disk(tmp_path / "resaved")
    assert list((tmp_path / "mapped").glob("cache-*"))

    assert texts(tmp_path) == (["mapped 0", "new 0", "train 0", "train 1"], [])
    assert texts(tmp_path / "splits", split="test") == texts(tmp_path / "splits" / "test") == (["test 0"], [])
    with pytest.raises(ValidationError, match="has no split `dev`"):
        texts(tmp_path / "splits", split="dev")
    next((tmp_path / "resaved").glob("*-of-00001.arrow")).unlink()
    with pytest.raises(ValidationError, match="is missing from a saved dataset"):
        texts(tmp_path / "resaved")


def test_links_are_followed_once_and_unknown_files_are_named(tmp_path):
    for name in ("data/own/a.txt", "data/notes.docx", "elsewhere/b.txt", "unrelated.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    for link, target in {
        "data/linked": "elsewhere",
        "data/again": "data/own",
        "elsewhere/loop": "data",
        "data/up": ".",
    }.items():
        (tmp_path / link).symlink_to(tmp_path / target)

    found, [notice] = texts(tmp_path / "data")
    assert found == ["elsewhere/b.txt", "data/own/a.txt"]
    assert "Skipped 1 of the files" in notice
    assert notice.endswith("notes.docx")

    (tmp_path / "data/gone.txt").symlink_to(tmp_path / "nothing")
    with pytest.raises(ValidationError, match=r"gone\.txt is a link to a file that does not exist"):
        texts(tmp_path / "data")


@pytest.mark.parametrize(
    ("encoding", "text"),
    [
        ("cp1250", "Dziękuję bardzo, Łódź jest piękna"),
        ("cp1251", "Привет, как дела сегодня"),
        ("cp1252", "Grüße aus Köln für 5 €"),
        ("shift_jis", "こんにちは、今日はいい天気ですね"),
        ("gbk", "你好，今天天气很好"),  # noqa: RUF001
        ("utf-16-be", "Grüße"),
    ],
)
@pytest.mark.parametrize("ascii_rows", [0, 5000])
def test_another_encoding_is_refused_until_it_is_named(tmp_path, encoding, text, ascii_rows):
    written = ["plain"] * ascii_rows + [text]
    path = tmp_path / "rows.jsonl"
    path.write_text("".join(json.dumps({"text": row}, ensure_ascii=False) + "\n" for row in written), encoding)
    line = 1 if encoding == "utf-16-be" else len(written)
    with pytest.raises(UsageError, match=rf"rows\.jsonl, line {line}: .*Save it as UTF-8.*`encoding"):
        texts(path)
    assert texts(path, encoding=encoding) == (written, [])


def test_a_column_that_is_not_the_text_is_never_read_in_the_wrong_encoding(tmp_path):
    (path := tmp_path / "rows.csv").write_text("prompt,answer\nA drink?,Café\n", "cp1252")
    with pytest.raises(UsageError, match="line 2: it is not UTF-8"):
        read(path, "prompts")
    assert read(path, "chat", encoding="cp1252")[0][0]["messages"][1]["content"] == "Café"


def test_a_byte_order_mark_overrules_the_encoding_of_its_folder(tmp_path):
    for encoding in ("cp850", "utf-8-sig", "utf-16"):
        (tmp_path / f"{encoding}.txt").write_text("café", encoding)
    assert texts(tmp_path, encoding="cp850") == (["café"] * 3, [])
    with pytest.raises(ValidationError, match="`base64` is not a text encoding"):
        texts(tmp_path, encoding="base64")


def test_a_template_is_refused_for_an_invalid_byte_after_valid_text(tmp_path):
    path = tmp_path / "chat.jinja"
    path.write_bytes("café\n".encode() + "café\n".encode("cp1252"))
    with pytest.raises(UsageError, match="line 2: it is not UTF-8"):
        read_text(path)


def test_a_recipe_in_a_code_page_is_refused_with_how_to_save_it(tmp_path):
    (path := tmp_path / "recipe.yaml").write_text("seed: 1\nname: café", "cp1252")
    with pytest.raises(UsageError, match=r"line 2: it is not UTF-8\. Save it as UTF-8\.$"):
        read_text(path)
