"""The prompts that a run takes from a user's file, and the folder for their answers."""

import hashlib
import heapq
import json
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from redraft.checkpoints.tokenization.tokenizer import Tokenizer
from redraft.errors import PromptError
from redraft.format.prompt_files import FilePrompt, read_prompts
from redraft.progress import Reporter
from redraft.training.selfplay import ANSWER_TOKENS

_LONGEST_PROMPT = 1024
# An answer has up to 144 tokens and its prompt is drawn at random, so few are drawn twice.
_TOKENS_PER_PROMPT = 32
_FEWEST_PROMPTS = 64  # This is one for each row of self-play's batch.
_OLDER_FOLDER_PATTERN = f"prompts-{'?' * 12}"  # Today's folders have a longer hash in their name.


class _HashedPrompt(NamedTuple):
    key: bytes  # the hash of its messages, by which the heap orders it
    number: int  # its place among the file's prompts
    tokens: Sequence[int]


class UserPrompts:
    """A uniform sample of a file's distinct prompts, enough for `tokens` tokens of answers."""

    def __init__(
        self,
        path: Path,
        tokenizer: Tokenizer,
        max_positions: int,
        tokens: float,
        reporter: Reporter,
    ) -> None:
        self._path = path
        self._tokenizer = tokenizer
        self._reporter = reporter
        self._longest = min(_LONGEST_PROMPT, max_positions - ANSWER_TOKENS)
        self._sample_size = _FEWEST_PROMPTS + int(tokens / _TOKENS_PER_PROMPT)

    def take(self, data_dir: Path) -> tuple[list[Sequence[int]], Path]:
        """Return the sample, and the folder in `data_dir` for the answers to this file's prompts.

        An empty marker file in the folder says which prompts it answers.
        """
        may_have_older_folder = any(data_dir.glob(_OLDER_FOLDER_PATTERN))
        buffered: list[FilePrompt] = []
        with self._reading("Reading") as prompts:
            # Finding an older folder takes a second reading, which a pipe does not allow.
            if may_have_older_folder and not self._path.is_file():
                buffered = list(prompts)
            sample, digest = self._sample(buffered or prompts)

        marker_name = f"answers-to-{digest}"
        marker = next(data_dir.glob(f"prompts-*/{marker_name}"), None)
        if marker is not None:
            return sample, marker.parent

        folder = data_dir / f"prompts-{digest}"
        if may_have_older_folder:
            with self._reading("Looking for earlier answers to") as prompts:
                older_folder = data_dir / self._older_folder_name(buffered or prompts)
            if older_folder.exists():
                folder = older_folder
        folder.mkdir(parents=True, exist_ok=True)
        (folder / marker_name).touch()
        return sample, folder

    @contextmanager
    def _reading(self, action: str) -> Iterator[Iterator[FilePrompt]]:
        """Read the file's prompts under a progress bar whose title starts with `action`."""
        with self._reporter.share(f"{action} the prompts in {self._path}") as show_progress:
            yield read_prompts(self._path, show_progress)

    def _sample(self, prompts: Iterable[FilePrompt]) -> tuple[list[Sequence[int]], str]:
        """Return the sample's tokens in the file's order, and a digest of all the prompts.

        The sample is the prompts with the greatest hashes, so most are skipped untokenized.
        """
        heap: list[_HashedPrompt] = []
        keys_in_heap: set[bytes] = set()
        digest = hashlib.sha256()
        too_long = 0
        first_too_long = ""
        for number, prompt in enumerate(prompts):
            if number == 0:  # Another template or tokenizer makes other prompts of the same file.
                digest.update(json.dumps(self._encode(prompt)).encode())
            key = hashlib.sha256(json.dumps(prompt.messages).encode()).digest()
            digest.update(key)
            is_outranked = len(heap) == self._sample_size and key < heap[0].key
            if key in keys_in_heap or is_outranked:
                continue

            tokens = self._encode(prompt)
            if len(tokens) > self._longest:
                too_long += 1
                first_too_long = first_too_long or prompt.place
                continue
            heapq.heappush(heap, _HashedPrompt(key, number, array("i", tokens)))
            keys_in_heap.add(key)
            if len(heap) > self._sample_size:
                keys_in_heap.remove(heapq.heappop(heap).key)

        if not heap:
            raise PromptError(
                f"Every prompt in {self._path} is over {self._longest} tokens. Shorten them."
            )
        if too_long:
            self._reporter.say(
                f"Left out {too_long} prompts of over {self._longest} tokens, "
                f"the first at {first_too_long}."
            )
        in_file_order = sorted(heap, key=lambda entry: entry.number)
        return [entry.tokens for entry in in_file_order], digest.hexdigest()[:16]

    def _older_folder_name(self, prompts: Iterable[FilePrompt]) -> str:
        """The name that earlier releases gave the folder for these prompts.

        They hashed the JSON list of every distinct prompt's tokens. Here that list is hashed an
        item at a time, so that a large file need not fit in memory.
        """
        digest = hashlib.sha256(b"[")
        seen: set[bytes] = set()
        for prompt in prompts:
            tokens = self._encode(prompt)
            item = json.dumps(tokens).encode()
            key = hashlib.sha256(item).digest()
            if len(tokens) > self._longest or key in seen:
                continue
            if seen:
                digest.update(b", ")
            digest.update(item)
            seen.add(key)
        digest.update(b"]")
        return f"prompts-{digest.hexdigest()[:12]}"

    def _encode(self, prompt: FilePrompt) -> list[int]:
        try:
            return self._tokenizer.encode_turns(prompt.messages)
        except PromptError as cause:
            raise PromptError(f"{prompt.place}: {cause}") from None
