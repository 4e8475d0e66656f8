"""Whether a reasoning model is thinking as its reply begins, or may yet begin to.

A thought is known by its markers' text, whichever tokens spell them.
"""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from redraft.checkpoints.tokenization.tokenizer import Tokenizer

_TAIL = 16  # tokens at a prompt's end, among which a template leaves its marker


class Phase(Enum):
    UNDECIDED = auto()  # the model may begin to think, or to answer
    THINKING = auto()
    CLOSED = auto()  # the thought has just ended
    ANSWERING = auto()


class Thinking(NamedTuple):
    phase: Phase = Phase.ANSWERING
    opener: str = ""  # the markers around a thought
    closer: str = ""
    call_opener: str = ""  # of a tool's call, which ends a thought too and begins the answer

    @property
    def call_starts(self) -> list[str]:
        """A thought may mention a tag such as <tool_call>, so only one with a brace ends it."""
        if self.call_opener.startswith("<"):
            return [self.call_opener + gap + "{" for gap in ("", "\n", " ")]
        return [self.call_opener] if self.call_opener else []


def thinking_after(
    prompt: Sequence[int], tokenizer: Tokenizer, *, is_reply: bool, continued: str | None = None
) -> Thinking:
    """A template opens the thought itself, or closes an empty one, or leaves it to the model.
    A message that is `continued` may have opened one any way back."""
    if tokenizer.thought_markers is None:
        return Thinking()
    opener, closer = tokenizer.thought_markers
    tail = tokenizer.decode(prompt[-_TAIL:], with_special=True).rstrip()
    if continued is not None and continued.strip():
        is_open = continued.rfind(opener) > continued.rfind(closer)
        if opener not in continued and closer not in continued:  # but the template may open it
            whole = tokenizer.decode(prompt, with_special=True).rstrip()
            is_open = whole.removesuffix(continued.strip()).rstrip().endswith(opener)
        phase = Phase.THINKING if is_open else Phase.ANSWERING
    elif tail.endswith(opener):
        phase = Phase.THINKING
    else:
        phase = Phase.UNDECIDED if is_reply and not tail.endswith(closer) else Phase.ANSWERING
    return Thinking(phase, opener, closer)
