"""The constraint and the server's parser agree on where a thought lies, however it is spelt."""

import random

import pytest

from redraft.runtime.thinking import Phase, Thinking, thinking_after
from redraft.server.parsers.thought_parser import ThoughtParser
from tests.support.walks import start, steered, tokenizer

MARKERS = ("<think>", "</think>", "<call>")
PARTS = [*MARKERS, "<", "</th", "ink>", "a", "\n", " ", "7", "<call>{"]


@pytest.mark.parametrize("phase", [Phase.UNDECIDED, Phase.THINKING])
def test_what_the_parser_takes_for_the_answer_fits_the_constraint(phase):
    rng, answers = random.Random(0), []
    root = start(Thinking(phase, *MARKERS), regex=r" ?7|<call>\{")
    for _ in range(150):
        wanted = "".join([rng.choice(["", " ", "<think>"]), *rng.choices(PARTS, k=4), "</think>7"])
        if (text := steered(root, wanted, rng, most=50)) is not None:
            parser = ThoughtParser(Thinking(phase, *MARKERS))
            answers.append((parser.read(text)[1] + parser.finish()[1], text))
    assert {answer for answer, _ in answers} == {"7", " 7", "<call>{"}
    assert any("</think>" in text for _, text in answers)
    assert any(answer == "<call>{" != text and "</think>" not in text for answer, text in answers)


@pytest.mark.parametrize(
    ("prompt", "continued", "phase"),
    [
        ("<turn>", None, Phase.UNDECIDED),
        ("<turn><think>\n", None, Phase.THINKING),
        ("<turn><think>\n\n</think>\n\n", None, Phase.ANSWERING),
        (
            "<turn><think>Let me see now, for a while",
            "<think>Let me see now, for a while",
            Phase.THINKING,
        ),
        ("<turn><think>\nLet me", "Let me", Phase.THINKING),
        ("<turn><think>a</think>b", "<think>a</think>b", Phase.ANSWERING),
    ],
)
def test_markers_need_not_be_tokens(prompt, continued, phase):
    tokens = tokenizer().encode(prompt)
    found = thinking_after(tokens, tokenizer(), is_reply=not continued, continued=continued)
    assert found == Thinking(phase, "<think>", "</think>")
