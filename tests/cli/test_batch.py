"""`redraft run --prompts`."""

import json

import pytest

from tests.support import agents
from tests.support.cli import redraft_command
from tests.support.text import say


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("batch")
    agents.agent(folder).close()

    def run(name, lines, *flags):
        (folder / name).write_text("\n".join(lines))
        status, out, err = redraft_command("run", folder / "e", "--prompts", folder / name, *flags)
        return status, [*map(json.loads, out.splitlines())], err

    return run


def test_answers_come_in_order_though_the_first_takes_longest(run):
    status, lines, err = run("a.txt", ["A", *"!" * 20], "--raw", "--max-tokens", 12)
    assert [line["text"] for line in lines] == ["BCDEFGHIJKLM", *["Sunny today."] * 20]
    assert [line["index"] for line in lines] == [*range(21)]
    assert status == 0 and "Answering" in err and "%" in err


def test_it_goes_on_past_a_bad_line(run):
    tools = {"messages": [say("user", "a")], "tools": agents.as_tools(agents.CLOCK)}
    records = [{"prompt": "a" * 300}, {"a": 1}, tools, {"prompt": [ord("!")], "max_tokens": 1}]
    given = ['{"prompt": "a"}', "{broken", "a" * 2_500_000, *map(json.dumps, records)]
    status, lines, err = run("a.jsonl", given)
    causes = [
        "line 2: not valid JSON",
        "line 3: over",
        "line 4: The prompt has",
        "line 5: expected",
    ]
    assert all(cause in line["error"] for cause, line in zip(causes, lines[1:5], strict=True))
    assert (lines[0]["text"], lines[6]["text"]) == ("Sunny today.", "Sunny") and "Oslo" in lines[5][
        "text"
    ]
    assert status == 2 and "4 of 7 prompts failed" in err
    assert run("b.csv", ["prompt,max_tokens", "a,1"])[1][0]["text"] == "Sunny"
    _, lines, _ = run("a.csv", ["id,prompt", "1,a,b", "2,a"])
    assert "more cells" in lines[0]["error"] and lines[1]["text"] == "Sunny today."


@pytest.mark.parametrize(
    ("given", "flags", "cause"),
    [
        ([], [], "holds no prompt"),
        (["a"], ["--prompt", "a"], "Drop one"),
        (["a"], ["--show-drafts"], "Drop one"),
        (["a"], ["--regex", "("], "regex cannot be used"),
    ],
)
def test_what_no_line_could_mend_is_refused_once(run, given, flags, cause):
    status, lines, err = run("b.txt", given, *flags)
    assert (status, lines) == (2, []) and cause in err


def test_a_column_called_prefix_names_no_folder(run):
    status, lines, _ = run("a.csv", ["prefix,prompt", "Dear,a"])
    assert status == 0 and lines[0]["text"] == "Sunny today."
