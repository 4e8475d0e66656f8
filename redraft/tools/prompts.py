"""The prompts that bench and verify run: a few built-in ones, or a user's file."""

import random
from pathlib import Path
from typing import NamedTuple

from redraft.checkpoints.tokenization.tokenizer import Tokenizer
from redraft.errors import PromptError
from redraft.format.manifest import Manifest
from redraft.format.prompt_files import FilePrompt, read_prompts
from redraft.runtime.inputs.prompts import encode_prompt

_BUILT_IN_PROMPTS = {
    "questions": "Why do leaves change colour in autumn?",
    "code": "Write a Python function that merges two sorted lists, and explain how it works.",
    "maths": "A tank holds 240 litres and drains 15 litres a minute. When is it a quarter full?",
    "writing": "Write the opening of a story about a lighthouse keeper who receives a letter.",
}


class PromptCase(NamedTuple):
    """A tokenized prompt, with the category under which its figures are reported."""

    category: str
    tokens: list[int]


def load_cases(
    path: Path | None, manifest: Manifest, tokenizer: Tokenizer | None
) -> list[PromptCase]:
    """The prompts in `path`, or else the built-in ones, or random ids if there is no tokenizer."""
    if path is not None:
        return [_encode(prompt, manifest, tokenizer) for prompt in read_prompts(path)]
    longest = manifest.max_seq_len // 2  # This leaves room for an answer.
    rng = random.Random(0)
    cases = []
    for category, text in _BUILT_IN_PROMPTS.items():
        if tokenizer is None:
            tokens = rng.choices(range(manifest.vocab_size), k=min(16, longest))
            cases.append(PromptCase("random ids", tokens))
        else:
            tokens = tokenizer.encode_turns([{"role": "user", "content": text}])
            cases.append(PromptCase(category, tokens[-longest:]))
    return cases


def _encode(prompt: FilePrompt, manifest: Manifest, tokenizer: Tokenizer | None) -> PromptCase:
    """Tokenize a file's prompt. An error names the prompt's place in the file."""
    try:
        # encode_prompt checks that the tokens fit, and refuses messages if there is no tokenizer.
        content = tokenizer.encode_turns(prompt.messages) if tokenizer else prompt.messages
        return PromptCase(prompt.category, encode_prompt(content, manifest, tokenizer))
    except PromptError as cause:
        raise PromptError(f"{prompt.place}: {cause}") from None
