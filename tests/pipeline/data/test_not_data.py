"""The rows that people put around a table's data become no tasks or prompts."""

import pytest

from pipeline.config.sources import RowOptions, Source
from pipeline.data.layouts import read_rows
from pipeline.data.misreads import reading_fault
from pipeline.data.sources import list_files
from pipeline.data.stats import DataStats
from pipeline.store.details import StoredStats
from pipeline.store.digests import pin_file

ROWS = "lamp,3\nmug,1.5\nrug,\n"


def files_of(tmp_path, text, name="rows.csv"):
    (tmp_path / name).write_text(text)
    return [pin_file(file, tmp_path) for file in list_files(Source(source=str(tmp_path / name)))]


def first_cells(files, stats):
    tasks = read_rows(files, "prompts", stats, RowOptions(has_environment=True))
    return [next(iter(task.columns.values())) for task in tasks]


@pytest.mark.parametrize("column", ["item", "prompt"])
@pytest.mark.parametrize(
    ("table", "reason"),
    [
        ("```csv\n{},weight\n" + ROWS + "```\n", "fence"),
        ("```csv\n{}\nlamp\nmug\nrug\n```\n", "fence"),
        ("```\n{},weight\n" + ROWS + "```\nLet me know if you need more.\n", "remark"),
        ("{},weight\n,kg\n" + ROWS, "units"),
        ("{},weight\n-,[kg]\n" + ROWS, "units"),
        ("{},weight\n,-\n" + ROWS, "units"),
        ("{},weight\n" + ROWS + "Total,4.5\n", "totals"),
        ("```csv\n{},weight\n,kg\n" + ROWS + "Total:,4.5\n```\n", "totals"),
    ],
)
def test_a_row_around_the_data_is_dropped_with_its_reason(tmp_path, column, table, reason):
    stats = DataStats()
    assert first_cells(files_of(tmp_path, table.format(column)), stats) == ["lamp", "mug", "rug"]
    assert reason in str(stats)


@pytest.mark.parametrize(
    "rows",
    [
        "vase,unknown\n" + ROWS,
        ",2\n" + ROWS,
        "total,5\n" + ROWS,
        ROWS + "Total,a French firm\n",
        '"```\nprint(1)\n```",1\n' + ROWS,
    ],
)
def test_data_that_only_resembles_them_is_kept(tmp_path, rows):
    assert len(first_cells(files_of(tmp_path, "item,weight\n" + rows), DataStats())) == 4


@pytest.mark.parametrize(
    "table",
    [
        "operation,a,b\nsum,1,2\nproduct,3,4\nsum,5,6\n",
        "numbers,target\n-3 -1,-4\n3 1,4\n2 5,7\n",
        "share,rest\n1/2,1/2\n0.2,0.8\n1,0\n",
        "prompt\nGo on with each of these sequences\n1 2 3\n2 4 6\n",
        "item,note\nlamp,\n```\nitem,note\nmug,\nrug,\n```\nThat is all.\n",
        "item,note\nlamp,\n```csv\nitem,note\nmug\nrug\n```\n",
    ],
)
def test_tasks_that_are_sums_numbers_or_pasted_in_a_fence_are_all_kept(tmp_path, table):
    assert len(first_cells(files_of(tmp_path, table), DataStats())) == 3


def test_a_fence_in_a_text_file_is_no_prompt(tmp_path):
    assert first_cells(files_of(tmp_path, "```text\nWhy?\nHow?\n```\n", "rows.txt"), DataStats()) == ["Why?", "How?"]


def test_stored_work_is_faulty_only_if_it_trained_on_such_a_row(tmp_path):
    files = files_of(tmp_path, "```csv\nprompt,completion\nWhy?,Because.\n```\n")
    assert "line 4 for data" in reading_fault(StoredStats(), files, "prompts")
    assert reading_fault(StoredStats(), files, "chat") is None
