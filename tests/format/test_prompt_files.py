import json

import pytest

from redraft import RedraftError
from redraft.format.prompt_files import read_prompts

SYSTEM, USER = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Où?"}
RECORDS = [
    {"messages": [SYSTEM, USER, {"role": "assistant", "content": "Here."}]},
    {"conversations": [{"from": "Human ", "value": "Où?"}, {"from": "gpt", "value": "Here."}]},
    {"turns": ["Où?", "And then?"], "category": "travel"},
    {"prompt": "Où?"},
]
LINES = [json.dumps(record, ensure_ascii=False) for record in RECORDS]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("between", ["\n", "\r\n", "\r", "\n \n\n"])
def test_an_ordinary_file_reads_like_a_clean_one(tmp_path, encoding, between):
    path = tmp_path / "prompts"
    path.write_bytes(between.join(LINES).encode(encoding))
    prompts = list(read_prompts(path))
    assert [prompt.messages for prompt in prompts] == [[SYSTEM, USER], [USER], [USER], [USER]]
    assert prompts[2].category == "travel"
    path.write_bytes(between.join(["Où?", "Où?", ""]).encode(encoding))
    assert [prompt.messages for prompt in read_prompts(path)] == [[USER], [USER]]


@pytest.mark.parametrize(
    ("encoding", "line"), [("utf-16", 1), ("utf-32", 1), ("cp1252", 3001), ("mac-roman", 3001)]
)
def test_a_file_in_another_encoding_is_refused_with_the_remedy(tmp_path, encoding, line):
    path = tmp_path / "prompts.txt"
    path.write_text("Where?\n" * 3000 + "Où?\n", encoding=encoding)
    with pytest.raises(RedraftError, match=f"line {line}: not valid UTF-8.*Save it as UTF-8"):
        list(read_prompts(path))


@pytest.mark.parametrize(
    "line",
    [
        b"{",
        b"[]",
        b'{"messages": [5]}',
        b'{"messages": []}',
        b'{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}',
        b'{"text": "\xff"}',
        b'{"text": "\\ud800"}',
        b"[" * 99999,
        b"x" * 10**7,
    ],
    ids=lambda line: ascii(line[:18]),
)
def test_a_bad_line_is_reported_by_its_number(tmp_path, line):
    path = tmp_path / "prompts.jsonl"
    path.write_bytes(LINES[0].encode() + b"\n\n" + line)
    with pytest.raises(RedraftError, match="prompts.jsonl, line 3: "):
        list(read_prompts(path))


def test_the_other_forms_of_openais_messages(tmp_path):
    parts = [{"type": "text", "text": "Où"}, {"type": "text", "text": "?"}]
    turns = [
        SYSTEM | {"role": "developer"},
        USER | {"content": parts},
        {"role": "assistant", "content": None},
    ]
    (tmp_path / "x").write_text(json.dumps({"messages": turns}))
    (prompt,) = read_prompts(tmp_path / "x")
    assert prompt.messages == [SYSTEM, USER | {"content": "Où\n?"}]


def test_a_file_that_is_absent_or_empty(tmp_path):
    with pytest.raises(RedraftError, match="Cannot read"):
        list(read_prompts(tmp_path / "x"))
    (tmp_path / "x").write_text("\n")
    with pytest.raises(RedraftError, match="no prompt"):
        list(read_prompts(tmp_path / "x"))
