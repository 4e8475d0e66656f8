"""Whether a reasoning model is thinking as its reply begins, or may yet begin to.

A thought is known by its markers' text, whichever tokens spell them.
"""

from collections.abc import Sequence
from enum import Enum, auto
from typing import NamedTuple

from redraft.checkpoints.tokenization.tokenizer import Tokenizer

_TAIL_TOKENS = 16  # at a prompt's end, among which a template leaves its marker


class Phase(Enum):
    UNDECIDED = auto()  # the model may begin to think, or to answer
    THINKING = auto()
    CLOSED = auto()  # the thought has just ended
    ANSWERING = auto()


class Thinking(NamedTuple):
    """How far a reply has got with its thought, and the markers by which that can change."""

    phase: Phase = Phase.ANSWERING
    opener: str = ""  # such as <think>
    closer: str = ""  # such as </think>
    call_opener: str = ""  # such as <tool_call>. A call ends a thought too, and begins the answer

    @property
    def call_starts(self) -> list[str]:
        """The texts that begin a call. A thought may mention a tag, so a brace must follow."""
        if self.call_opener.startswith("<"):
            return [self.call_opener + gap + "{" for gap in ("", "\n", " ")]
        return [self.call_opener] if self.call_opener else []


def thinking_after(
    prompt: Sequence[int], tokenizer: Tokenizer, *, is_reply: bool, continued: str | None = None
) -> Thinking:
    """The state of the thought at the end of a prompt.

    A template opens the thought itself, or closes an empty one, or leaves it to the model.
    `continued` is the text of the last message, if the model is to continue that.
    """
    if tokenizer.thought_markers is None:
        return Thinking()
    opener, closer = tokenizer.thought_markers
    if continued is not None and continued.strip():
        if opener in continued or closer in continued:
            is_open = continued.rfind(opener) > continued.rfind(closer)
        else:  # The template may have opened a thought just before the message.
            prompt_text = tokenizer.decode(prompt, with_special=True).rstrip()
            before_message = prompt_text.removesuffix(continued.strip())
            is_open = before_message.rstrip().endswith(opener)
        return Thinking(Phase.THINKING if is_open else Phase.ANSWERING, opener, closer)

    tail = tokenizer.decode(prompt[-_TAIL_TOKENS:], with_special=True).rstrip()
    if tail.endswith(opener):
        phase = Phase.THINKING
    elif is_reply and not tail.endswith(closer):
        phase = Phase.UNDECIDED
    else:
        phase = Phase.ANSWERING
    return Thinking(phase, opener, closer)
