"""The prompts that bench and verify run: a few of our own, or a user's file."""

import random
from pathlib import Path
from typing import NamedTuple

from redraft.checkpoints.tokenization.tokenizer import Tokenizer
from redraft.errors import PromptError
from redraft.format.manifest import Manifest
from redraft.format.prompt_files import FilePrompt, read_prompts
from redraft.runtime.inputs.prompts import encode_prompt

_OWN = {
    "questions": "Why do leaves change colour in autumn?",
    "code": "Write a Python function that merges two sorted lists, and explain how it works.",
    "maths": "A tank holds 240 litres and drains 15 litres a minute. When is it a quarter full?",
    "writing": "Write the opening of a story about a lighthouse keeper who receives a letter.",
}


class Case(NamedTuple):
    category: str
    tokens: list[int]


def load_cases(path: Path | None, manifest: Manifest, tokenizer: Tokenizer | None) -> list[Case]:
    if path is not None:
        return [_case(prompt, manifest, tokenizer) for prompt in read_prompts(path)]
    longest = manifest.max_seq_len // 2
    if tokenizer is None:
        rng, vocabulary = random.Random(0), range(manifest.vocab_size)
        return [Case("random ids", rng.choices(vocabulary, k=min(16, longest))) for _ in _OWN]
    return [
        Case(category, tokenizer.encode_turns([{"role": "user", "content": text}])[-longest:])
        for category, text in _OWN.items()
    ]


def _case(prompt: FilePrompt, manifest: Manifest, tokenizer: Tokenizer | None) -> Case:
    try:
        tokens = tokenizer.encode_turns(prompt.messages) if tokenizer else prompt.messages
        return Case(prompt.category, encode_prompt(tokens, manifest, tokenizer))
    except PromptError as cause:
        raise PromptError(f"{prompt.place}: {cause}") from None
