"""The command to suggest for an engine that has just been built."""

import shlex
from contextlib import suppress
from pathlib import Path

from redraft.checkpoints.tokenization.tokenizer import Tokenizer
from redraft.errors import PromptError
from redraft.format.manifest import TOKENIZER, Manifest
from redraft.runtime.inputs.prompts import encode_prompt

_QUESTION = "Why is the sky blue?"


def first_command(folder: Path) -> str:
    """Ask it a question, unless it has no tokenizer or no room for one."""
    manifest = Manifest.read(folder)
    path = f"./{folder}" if str(folder).startswith("-") else str(folder)
    if TOKENIZER in manifest.files:
        tokenizer = Tokenizer(folder)
        chat = [{"role": "user", "content": _QUESTION}]
        usual = chat if tokenizer.has_chat_template else _QUESTION
        for prompt, flags in ((usual, []), (_QUESTION, ["--raw"])):
            with suppress(PromptError):
                encode_prompt(prompt, manifest, tokenizer)
                return shlex.join(["redraft", "run", path, "--prompt", _QUESTION, *flags])
    return shlex.join(["redraft", "inspect", path])
