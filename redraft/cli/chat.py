"""Streaming answers to the terminal, once or as a chat."""

import sys
from contextlib import closing, suppress
from pathlib import Path

from redraft.checkpoints.tokenization.tokenizer import Tokenizer
from redraft.cli.common import print_table
from redraft.errors import GenerationError, InputError, PromptError
from redraft.format.manifest import CHAT_TEMPLATE, TOKENIZER, Manifest
from redraft.progress import Reporter, printable
from redraft.runtime.engine import Engine
from redraft.runtime.inputs.encoding import Prompt
from redraft.runtime.outputs.results import Chunk, TokenLogprobs
from redraft.runtime.params import SamplingParams

_GREEN = "\x1b[32m"
_RESET = "\x1b[0m"


class TerminalChat:
    """Prints an engine's answers as they come, and remembers the turns so far."""

    def __init__(
        self,
        engine: Engine,
        folder: Path,
        params: SamplingParams,
        reporter: Reporter,
        *,
        system: str | None,
        raw: bool,
        show_drafts: bool,
    ) -> None:
        """With `raw`, the model continues each text, with no chat template and no history."""
        files = Manifest.read(folder).files
        if TOKENIZER not in files:
            raise PromptError(
                "This engine was built from a checkpoint with no tokenizer, so it reads no text. "
                "Pass token ids to redraft.Engine from Python, or add a tokenizer and rebuild."
            )
        if not raw and CHAT_TEMPLATE not in files:
            reporter.say("This model has no chat template, so it will continue the prompt.")
            raw = True
        self._engine = engine
        self._folder = folder
        self._params = params
        self._reporter = reporter
        self._raw = raw
        self._show_drafts = show_drafts
        self._system_turns = [] if system is None else [{"role": "system", "content": system}]
        self._history: list[dict[str, str]] = []

    def prompt_for(self, text: str) -> Prompt:
        """The chat so far with `text` as the user's next turn, or in raw mode just `text`."""
        if self._raw:
            return text
        return [*self._system_turns, *self._history, {"role": "user", "content": text}]

    def answer(self, text: str) -> None:
        """Stream the answer to standard output, and report its speed on standard error."""
        chunks = []
        with closing(self._engine.stream(self.prompt_for(text), self._params)) as stream:
            for chunk in stream:
                chunks.append(chunk)
                self._print_chunk(chunk)
        print(flush=True)
        reply = "".join(chunk.text for chunk in chunks)
        self._history += [
            {"role": "user", "content": text},
            {"role": "assistant", "content": reply},
        ]

        prompt_logprobs = chunks[0].prompt_logprobs
        if prompt_logprobs is not None:
            # The prompt's first token has no log-probability.
            entries = [entry for entry in prompt_logprobs if entry is not None]
            self._print_logprobs("The prompt's log-probabilities", entries)
        if self._params.logprobs is not None:
            entries = [entry for chunk in chunks for entry in chunk.logprobs or ()]
            self._print_logprobs("Log-probabilities", entries)

        stats = chunks[-1].stats
        assert stats is not None
        self._reporter.say(
            f"[{stats.completion_tokens} tokens ({chunks[-1].finish_reason}), "
            f"{stats.tokens_per_second:.1f} tokens/s, {stats.tokens_per_step:.2f} tokens per step, "
            f"first token after {stats.time_to_first_token:.2f} s]"
        )

    def run_interactively(self) -> None:
        """Answer each line that is typed, until Ctrl-D."""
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
            except (GenerationError, InputError) as error:
                hint = " Or type /new." if self._history else ""
                self._reporter.say(f"Error: {error}{hint}")

    def _print_chunk(self, chunk: Chunk) -> None:
        # Control characters are escaped, so that the model cannot steer a terminal.
        text = printable(chunk.text) if sys.stdout.isatty() else chunk.text
        if text and self._show_drafts and chunk.drafted:
            text = f"{_GREEN}{text}{_RESET}"
        print(text, end="", flush=True)

    def _print_logprobs(self, title: str, entries: list[TokenLogprobs]) -> None:
        tokenizer = Tokenizer(self._folder)
        rows = [("token", "logprob", "likeliest")]
        for entry in entries:
            text = tokenizer.decode_token(entry.token_id)
            likeliest = ", ".join(
                f"{tokenizer.decode_token(token)!r} {logprob:.3f}"
                for token, logprob in entry.top.items()
            )
            rows.append((repr(text), f"{entry.logprob:.3f}", likeliest))
        print_table(title, rows)
