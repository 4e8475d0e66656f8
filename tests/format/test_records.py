"""Prompts in tables and in JSON arrays, and files that are not text."""

import csv
import io
import json
import tracemalloc

import pytest

from redraft import RedraftError
from redraft.format.prompt_files import COLUMNS, read_prompts
from redraft.format.records import LONGEST_RECORD, read_records
from tests.support.cli import redraft_command

TEXTS = ["Où?", 'Say "a, b; c|d"', "two\nlines\tand a tab"]
SHAREGPT = [
    {"id": 1, "conversations": [{"from": "human", "value": text}, {"from": "gpt", "value": "No."}]}
    for text in TEXTS
]


def read(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return [prompt.messages[-1]["content"] for prompt in read_prompts(path)]


@pytest.mark.parametrize("name", ["prompts.csv", "PROMPTS.TSV", "prompts.txt"])
@pytest.mark.parametrize("separator", ",;\t|")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_a_table_gives_its_prompts(tmp_path, name, separator, quoting):
    rows = [("id", "Prompt", "category"), *((n, text, f"kind {n}") for n, text in enumerate(TEXTS))]
    csv.writer(table := io.StringIO(), delimiter=separator, quoting=quoting).writerows(rows)
    assert read(tmp_path / name, table.getvalue().encode("utf-8-sig")) == TEXTS
    last = [*read_prompts(tmp_path / name)][-1]
    assert (last.category, last.place) == ("kind 2", f"{tmp_path / name}, line 4")


@pytest.mark.parametrize(
    "content",
    [
        'My prompts\n\nid,prompt\n1,"a, b"\n,\n2,c\n',
        "sep=;\nid;prompt;;\n1;a, b;;\nid;prompt;;\n2;c\n",
        'id, text \n1, "a, b"\n2, c,\n',
        'prompt\na, b\n"c"\n',
    ],
)
def test_a_table_as_people_and_spreadsheets_write_it(tmp_path, content):
    assert read(tmp_path / "prompts.csv", content) == ["a, b", "c"]


@pytest.mark.parametrize("name", ["prompts.json", "prompts.jsonl", "prompts"])
@pytest.mark.parametrize(
    "content",
    [
        json.dumps(SHAREGPT),
        json.dumps(SHAREGPT, indent=2),
        json.dumps(TEXTS),
        "\n".join(json.dumps(record, indent=2) for record in SHAREGPT),
    ],
    ids=["array", "indented", "strings", "objects over several lines"],
)
def test_json_gives_its_prompts(tmp_path, name, content):
    assert read(tmp_path / name, content) == TEXTS


def test_an_array_gives_each_record_as_json_would_and_its_first_line(tmp_path):
    records = [{"text": "😀", "temperature": 0.5, "seed": 2**64, "stop": ["a", None, True]}] * 2
    path = tmp_path / "prompts.json"
    path.write_text(json.dumps(records, indent=1))
    first, second = read_records(path, COLUMNS, lambda share: None)
    assert json.dumps([first.content, second.content]) == json.dumps(records)
    assert second.place == f"{path}, line 12, record 2"


def test_records_at_the_limit_are_read(tmp_path):
    texts = ["a" * (LONGEST_RECORD - len('""'))] * 2
    assert read(tmp_path / "prompts.json", json.dumps(texts)) == texts


@pytest.mark.parametrize(
    "first",
    ["[INST] Hi [/INST]", "[1] is a citation", "Here is my long, text, to sum up", '"Hi'],
)
def test_text_that_only_resembles_another_form_stays_text(tmp_path, first):
    assert read(tmp_path / "prompts.txt", f"{first}\nb") == [first, "b"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,question\n1,a", "no header with a column 'prompt' or 'text'"),
        ("a.csv", "id,prompt\n1,a\n2,b, c", "line 3: more cells than the header.*quotes"),
        ("a.csv", 'id,prompt\n1,"a\n2,b', "line 2: not valid CSV"),
        ("a.csv", "id,prompt\n1,\n", "line 2: the prompt is empty"),
        ("a.csv", "id,prompt,text\n1,,an answer\n", "line 2: the prompt is empty"),
        ("a.csv", "prompt,prompt\na,b", "line 1: two columns have the same name"),
        ("a.csv", "id,prompt\n", "holds no prompt"),
        ("a.json", "[]", "holds no prompt"),
        ("a.json", '[{"text": "a"},\n\n5]', "line 3, record 2: expected an object"),
        ("a.json", '[{"text": "a"},', "record 2: not valid JSON"),
        ("a.json", '["a", "b",\n"c" "d"]', "line 2, record 4: not valid JSON"),
        ("a.json", '{\n"text": "a"}\n{"text":', "line 3, record 2: not valid JSON"),
        ("a.json", '["a", ' + "é" * 99, "record 2: not valid JSON .lexical error"),
        ("a.json", "[" * 500_000, "record 1: not valid JSON .it is nested too deeply"),
        ("a.json", '[{"id": ' + "9" * 5000 + "}]", "not valid JSON .a huge number"),
        ("a.json", '["\\udc00"]', "not valid JSON .*half of a surrogate pair"),
        ("a.json", '["a", "\\ud800"]', "record 2: not valid JSON .half of a surrogate pair"),
        ("a.json", '["\\uD800\\u0041", "b"]', "record 1: not valid JSON .half of a surrogate"),
        ("a.json", '["a"]\n["b"]', "the array ends, and more follows"),
        ("a.json", json.dumps(["a" * 1_500_000]), "record 1: over 1,000,000 characters"),
        ("a.json", json.dumps(["a" * 5_000_000]), "record 1: .*over 1,000,000 characters"),
        ("a.txt", "a\nb\0c", "line 2: a NUL character"),
        ("a.txt", "Hello".encode("utf-16-le"), "UTF-16 with no byte-order mark"),
        ("a.jsonl", json.dumps({"text": "a\0"}), "line 1: its text has a NUL character"),
        ("a.csv", "id,prompt\n1,\0", "line 2: a NUL character"),
    ],
    ids=lambda value: ascii(value[:25]),
)
def test_what_would_be_misread_is_refused(tmp_path, name, content, message):
    with pytest.raises(RedraftError, match=message):
        read(tmp_path / name, content)


@pytest.mark.parametrize("shift", range(13))
def test_an_escape_may_lie_across_two_of_the_parsers_chunks(tmp_path, shift):
    texts = ["a" * (16_384 - 2 - shift) + "🐈 \\ud800 é"]
    assert read(tmp_path / "prompts.json", json.dumps(texts)) == texts


def test_a_piped_prompt_with_a_nul_is_refused(checkpoint):
    ran = redraft_command("run", checkpoint, stdin="Hello".encode("utf-16-le"))
    assert ran.status == 2 and "has a NUL character" in ran.err


@pytest.mark.parametrize("indent", [None, 1])
def test_a_long_array_is_never_held_whole(tmp_path, indent):
    path, count = tmp_path / "prompts.json", 4000
    path.write_text(json.dumps([{"text": f"{n:010000}"} for n in range(count)], indent=indent))
    tracemalloc.start()
    try:
        numbers = [int(prompt.messages[0]["content"][-9:]) for prompt in read_prompts(path)]
        assert tracemalloc.get_traced_memory()[1] < path.stat().st_size / 2
    finally:
        tracemalloc.stop()
    assert numbers == [*range(count)]
