"""The ways in which models write a thought, and which of them a chat template uses."""

from typing import NamedTuple


class ThoughtFormat(NamedTuple):
    opener: str
    closer: str
    answer_tags: tuple[str, str] | None = None  # which the model may put around its answer
    # In harmony, a thought and an answer are two messages, and each has a header.
    next_message: str = ""  # what follows the closer
    answer_header: str = ""


HARMONY = ThoughtFormat(
    opener="<|channel|>analysis<|message|>",
    closer="<|end|>",
    next_message="<|start|>assistant",
    answer_header="<|channel|>final<|message|>",
)
_THINK = ThoughtFormat("<think>", "</think>")

# By their names for --reasoning-parser. A template has the first of these that it spells, so a
# format comes before any whose markers are among its own.
THOUGHT_FORMATS = {
    "openai_gptoss": HARMONY,
    "granite_v33": _THINK._replace(answer_tags=("<response>", "</response>")),
    "qwen3": _THINK,
    "deepseek_r1": _THINK,
    "mistral": ThoughtFormat("[THINK]", "[/THINK]"),
    "gemma4": ThoughtFormat("<|channel>thought", "<channel|>"),
    "granite": ThoughtFormat("Here is my thought process:", "Here is my response:"),
}


def thought_format_in(template: str) -> ThoughtFormat | None:
    """Models that never think may have the markers' tokens too, so the template must spell them.

    It need not spell the opener, since it may only cut earlier thoughts at their closer.
    """
    for thought_format in THOUGHT_FORMATS.values():
        answer_tags = thought_format.answer_tags or ()
        markers = [thought_format.closer, thought_format.answer_header, *answer_tags]
        if all(marker in template for marker in markers):
            return thought_format
    return None
