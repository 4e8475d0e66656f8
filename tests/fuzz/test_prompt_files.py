"""Whatever a prompt file holds, it gives prompts or a RedraftError. FUZZ_EXAMPLES sets how many."""

import csv
import io
import json
import os

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from redraft import RedraftError
from redraft.format.prompt_files import read_prompts

fuzz = settings(max_examples=int(os.environ.get("FUZZ_EXAMPLES") or 200))

KEYS = "messages conversations turns prompt text category role content from value".split()  # noqa: SIM905
WORDS = [
    *KEYS,
    "user",
    "human",
    "assistant",
    "id",
    "sep=",
    "\ufeff",
    "\ud800",
    *'[]{}",;|\t\r\n\0 ',
]
texts = st.lists(st.sampled_from(WORDS) | st.text(max_size=3), max_size=5).map("".join)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner),
    max_leaves=6,
)
roles = st.sampled_from(["user", "user", "human", "assistant", "system"]) | texts
turns = st.lists(st.fixed_dictionaries({"role": roles, "content": texts | values}), max_size=3)
records = st.lists(
    st.fixed_dictionaries({"messages": turns})
    | st.fixed_dictionaries({"prompt": texts}, optional={"category": texts | values})
    | values,
    max_size=3,
)


def table(prompts, separator):
    rows = [("id", "prompt"), *enumerate(prompts)]
    csv.writer(file := io.StringIO(), delimiter=separator).writerows(rows)
    return file.getvalue()


def jsonl(records):
    return "\n".join(map(json.dumps, records))


separators, indents = st.sampled_from(",;\t|"), st.sampled_from([None, 1])
documents = st.one_of(
    records.map(jsonl),
    st.builds(json.dumps, records, indent=indents, ensure_ascii=st.booleans()),
    st.builds(table, st.lists(texts, max_size=3), separators),
    st.lists(texts, max_size=3).map("\n".join),
)


@st.composite
def damaged_files(draw):
    encoding = draw(st.sampled_from(["utf-8", "utf-8", "utf-8", "utf-8-sig", "utf-16"]))
    content = bytearray(draw(documents).encode(encoding, "surrogatepass"))
    for _ in range(draw(st.integers(0, 2))):
        at = draw(st.integers(0, len(content)))
        content[at : at + draw(st.integers(0, 9))] = draw(st.binary(max_size=3))
    return content


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


@fuzz
@given(content=damaged_files(), name=st.sampled_from(["a", "a.jsonl", "a.json", "a.csv"]))
def test_any_file_gives_prompts_or_a_refusal(folder, content, name):
    (folder / name).write_bytes(content)
    try:
        prompts = list(read_prompts(folder / name))
    except RedraftError as error:
        assert str(error).startswith(str(folder / name))
        return
    assert prompts
    for messages, *_ in prompts:
        assert messages[-1]["role"] == "user" and messages[-1]["content"].strip()
        assert json.dumps(messages, ensure_ascii=False).encode()


@fuzz
@given(
    prompts=st.lists(
        texts.map(str.strip).filter(lambda text: text and not set(text) & set("\0\r\ufeff\ud800")),
        min_size=1,
        max_size=3,
    ),
    separator=separators,
    indent=indents,
)
def test_every_form_gives_back_the_prompts_put_in(folder, prompts, separator, indent):
    listed = [{"prompt": prompt} for prompt in prompts]
    for content in (table(prompts, separator), jsonl(listed), json.dumps(listed, indent=indent)):
        (folder / "a").write_bytes(content.encode())
        assert [found.messages[0]["content"] for found in read_prompts(folder / "a")] == prompts
