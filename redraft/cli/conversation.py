"""Streaming answers to the terminal, once or as a chat."""

import sys
from contextlib import closing, suppress
from pathlib import Path

from redraft.checkpoints.tokenization.tokenizer import Tokenizer
from redraft.cli.common import print_table
from redraft.errors import GenerationError, OptionError, PromptError
from redraft.format.manifest import CHAT_TEMPLATE, TOKENIZER, Manifest
from redraft.progress import Reporter, printable
from redraft.runtime.engine import Engine
from redraft.runtime.inputs.encoding import Prompt
from redraft.runtime.outputs.results import TokenLogprobs
from redraft.runtime.params import SamplingParams

_GREEN, _RESET = "\x1b[32m", "\x1b[0m"


class Conversation:
    def __init__(
        self,
        engine: Engine,
        folder: Path,
        params: SamplingParams,
        reporter: Reporter,
        *,
        raw: bool,
        show_drafts: bool,
    ) -> None:
        self._engine, self._params, self._reporter = engine, params, reporter
        if TOKENIZER not in (files := Manifest.read(folder).files):
            raise PromptError(
                "This engine was built from a checkpoint with no tokenizer, so it reads no text. "
                "Pass token ids to redraft.Engine from Python, or add a tokenizer and rebuild."
            )
        self._folder, self._show_drafts = folder, show_drafts
        self._raw = raw or CHAT_TEMPLATE not in files
        self._history: list[dict[str, str]] = []
        if self._raw and not raw:
            reporter.say("This model has no chat template, so it will continue the prompt.")

    def prompt_for(self, text: str) -> Prompt:
        return text if self._raw else [*self._history, {"role": "user", "content": text}]

    def answer(self, text: str) -> None:
        chunks = []
        with closing(self._engine.stream(self.prompt_for(text), self._params)) as stream:
            for chunk in stream:
                chunks.append(chunk)
                shown = printable(chunk.text) if sys.stdout.isatty() else chunk.text
                coloured = self._show_drafts and chunk.drafted and shown
                print(f"{_GREEN}{shown}{_RESET}" if coloured else shown, end="", flush=True)
        print(flush=True)
        reply = "".join(chunk.text for chunk in chunks)
        self._history += [
            {"role": "user", "content": text},
            {"role": "assistant", "content": reply},
        ]
        if (of_prompt := chunks[0].prompt_logprobs) is not None:
            self._print_logprobs("The prompt's log-probabilities", [*filter(None, of_prompt)])
        if self._params.logprobs is not None:
            self._print_logprobs("Log-probabilities", [e for c in chunks for e in c.logprobs or ()])
        stats = chunks[-1].stats
        assert stats is not None
        self._reporter.say(
            f"[{stats.completion_tokens} tokens ({chunks[-1].finish_reason}), "
            f"{stats.tokens_per_second:.1f} tokens/s, {stats.tokens_per_step:.2f} tokens per step, "
            f"first token after {stats.time_to_first_token:.2f} s]"
        )

    def chat(self) -> None:
        with suppress(ImportError):
            import readline  # noqa: F401  (gives input() line editing and history)
        self._reporter.say("/new starts afresh, Ctrl-C stops an answer, and Ctrl-D leaves.")
        while True:
            try:
                text = input("> ").strip()
            except EOFError:
                print()
                return
            try:
                if text == "/new":
                    self._history.clear()
                elif text:
                    self.answer(text)
            except KeyboardInterrupt:
                print()
            except (GenerationError, OptionError, PromptError) as error:
                self._reporter.say(f"Error: {error}{' Or type /new.' if self._history else ''}")

    def _print_logprobs(self, title: str, entries: list[TokenLogprobs]) -> None:
        spell = Tokenizer(self._folder).spell
        rows = [
            (
                *(repr(spell(entry.token_id)), f"{entry.logprob:.3f}"),
                ", ".join(
                    f"{spell(token)!r} {logprob:.3f}" for token, logprob in entry.top.items()
                ),
            )
            for entry in entries
        ]
        print_table(title, [("token", "logprob", "likeliest"), *rows])
