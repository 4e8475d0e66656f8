"""What a client gives the core: a prompt and its settings, both checked."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

from redraft.runtime.constraints.constraint import Constraint
from redraft.runtime.outputs.stop_automaton import StopAutomaton, automaton_for
from redraft.runtime.params import SamplingParams
from redraft.runtime.virtual_tokens import NO_VIRTUAL_TOKENS, VirtualTokens


@dataclass(frozen=True, eq=False)
class Request:
    prompt: Sequence[int]
    params: SamplingParams
    virtual: VirtualTokens = NO_VIRTUAL_TOKENS  # they come before `prompt`
    constraint: Constraint | None = None
    salt: bytes = b""  # only requests with the same salt share cached prefixes
    sample: int = 0  # which of a prompt's n samples this is. Each draws with a seed of its own
    is_reply: bool = False  # to a chat, so that no space joins its text to the prompt's
    shown_special_tokens: Collection[int] = ()  # kept in the text, for a parser to find
    scored: bool = False  # report the logits at each of the prompt's tokens, and generate nothing
    uses_ngrams: bool = True  # off, to measure the engine's drafter alone
    stop_automaton: StopAutomaton | None = field(init=False)

    def __post_init__(self) -> None:
        # Built here because it can be slow, and a server calls `EngineCore.add` in its event loop.
        automaton = automaton_for(tuple(self.params.stop)) if self.params.stop else None
        object.__setattr__(self, "stop_automaton", automaton)

    @property
    def prompt_length(self) -> int:
        return self.virtual.length + len(self.prompt)
