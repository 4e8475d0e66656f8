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

    after_call_opener: str = "{"  # a thought may mention that tag, so this must follow it
    # As in ThoughtFormat.
    answer_tags: tuple[str, str] | None = None
    next_message: str = ""
    answer_header: str = ""

    @property
    def has_headers(self) -> bool:
        """Whether a thought, an answer and a call are each a message with a header (harmony)."""
        return bool(self.next_message)

    @property
    def markers(self) -> list[str]:
        """The texts that a reader of the rest of the reply must see, special tokens or not."""
        if self.phase is Phase.ANSWERING and not self.has_headers:
            return []
        return [self.opener, self.closer, self.next_message, self.answer_header]

    @property
    def call_starts(self) -> list[str]:
        """The texts that begin a call."""
        if not self.call_opener:
            return []
        gaps = ("", "\n", " ") if self.after_call_opener else ("",)
        return [self.call_opener + gap + self.after_call_opener for gap in gaps]


def thinking_after(
    prompt: Sequence[int], tokenizer: Tokenizer, *, is_reply: bool, continued: str | None = None
) -> Thinking:
    """The state of the thought at the end of a prompt.

    A template opens the thought itself, or closes an empty one, or leaves it to the model.
    `continued` is the text of the last message, if the model is to continue that.
    """
    thought_format = tokenizer.thought_format
    if thought_format is None:
        return Thinking()
    opener = thought_format.opener
    closer = thought_format.closer
    if continued is not None and continued.strip():
        if opener in continued or closer in continued:
            is_open = continued.rfind(opener) > continued.rfind(closer)
        else:  # The template may have opened a thought just before the message.
            prompt_text = tokenizer.decode(prompt, with_special=True).rstrip()
            before_message = prompt_text.removesuffix(continued.strip())
            is_open = before_message.rstrip().endswith(opener)
        return Thinking(Phase.THINKING if is_open else Phase.ANSWERING, **thought_format._asdict())

    tail = tokenizer.decode(prompt[-_TAIL_TOKENS:], with_special=True).rstrip()
    if tail.endswith(opener):
        phase = Phase.THINKING
    elif is_reply and not tail.endswith(closer):
        phase = Phase.UNDECIDED
    else:
        phase = Phase.ANSWERING
    return Thinking(phase, **thought_format._asdict())
