"""The prompts that a run takes from a user's file, and the folder for their answers."""

import hashlib
import heapq
import json
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from redraft.checkpoints.tokenization.tokenizer import Tokenizer
from redraft.errors import PromptError
from redraft.format.prompt_files import FilePrompt, read_prompts
from redraft.progress import Reporter
from redraft.training.selfplay import ANSWER_TOKENS

_LONGEST_PROMPT = 1024
# An answer has up to 144 tokens and its prompt is drawn at random, so few are drawn twice.
_TOKENS_PER_PROMPT = 32
_FEWEST_PROMPTS = 64  # one for each row of the batch
_NAMED_BY_TOKENS = f"prompts-{'?' * 12}"


class UserPrompts:
    """A fair sample of a file's distinct prompts, enough for `tokens` tokens of answers."""

    def __init__(
        self, path: Path, tokenizer: Tokenizer, positions: int, tokens: float, reporter: Reporter
    ) -> None:
        self._path, self._tokenizer, self._reporter = path, tokenizer, reporter
        self._longest = min(_LONGEST_PROMPT, positions - ANSWER_TOKENS)
        self._count = _FEWEST_PROMPTS + int(tokens / _TOKENS_PER_PROMPT)

    def take(self, data_dir: Path) -> tuple[list[Sequence[int]], Path]:
        """The sample, and a folder in `data_dir` that holds no answers to other files' prompts."""
        may_have_older = any(data_dir.glob(_NAMED_BY_TOKENS))
        with self._reading("Reading") as prompts:
            # Finding an older folder takes a second reading, which a pipe does not allow.
            piped = list(prompts) if may_have_older and not self._path.is_file() else []
            sample, digest = self._sample(piped or prompts)
        mark = f"answers-to-{digest}"
        if marked := next(data_dir.glob(f"prompts-*/{mark}"), None):
            return sample, marked.parent
        folder = data_dir / f"prompts-{digest}"
        if may_have_older:
            with self._reading("Looking for earlier answers to") as prompts:
                older = data_dir / self._name_by_tokens(piped or prompts)
            folder = older if older.exists() else folder
        folder.mkdir(parents=True, exist_ok=True)
        (folder / mark).touch()
        return sample, folder

    @contextmanager
    def _reading(self, doing: str) -> Iterator[Iterator[FilePrompt]]:
        with self._reporter.share(f"{doing} the prompts in {self._path}") as show:
            yield read_prompts(self._path, show)

    def _sample(self, prompts: Iterable[FilePrompt]) -> tuple[list[Sequence[int]], str]:
        """Keep those whose hashes are greatest, so that most are passed over untokenized."""
        kept: list[tuple[bytes, int, Sequence[int]]] = []  # a heap
        keys: set[bytes] = set()
        digest, too_long, first_too_long = hashlib.sha256(), 0, ""
        for index, prompt in enumerate(prompts):
            if index == 0:  # another template or tokenizer makes other prompts of the same file
                digest.update(json.dumps(self._encode(prompt)).encode())
            key = hashlib.sha256(json.dumps(prompt.messages).encode()).digest()
            digest.update(key)
            if key in keys or (len(kept) == self._count and key < kept[0][0]):
                continue
            if len(tokens := self._encode(prompt)) > self._longest:
                too_long, first_too_long = too_long + 1, first_too_long or prompt.place
                continue
            heapq.heappush(kept, (key, index, array("i", tokens)))
            keys.add(key)
            if len(kept) > self._count:
                keys.remove(heapq.heappop(kept)[0])
        if not kept:
            raise PromptError(
                f"Every prompt in {self._path} is over {self._longest} tokens. Shorten them."
            )
        if too_long:
            self._reporter.say(
                f"Left out {too_long} prompts of over {self._longest} tokens, "
                f"the first at {first_too_long}."
            )
        in_order = sorted(kept, key=lambda entry: entry[1])
        return [tokens for _, _, tokens in in_order], digest.hexdigest()[:16]

    def _name_by_tokens(self, prompts: Iterable[FilePrompt]) -> str:
        """Earlier releases hashed the JSON of a list of every distinct prompt's tokens."""
        digest, seen = hashlib.sha256(b"["), set[bytes]()
        for tokens in map(self._encode, prompts):
            text = json.dumps(tokens).encode()
            if len(tokens) <= self._longest and (key := hashlib.sha256(text).digest()) not in seen:
                digest.update(b", " * bool(seen) + text)
                seen.add(key)
        digest.update(b"]")
        return f"prompts-{digest.hexdigest()[:12]}"

    def _encode(self, prompt: FilePrompt) -> list[int]:
        try:
            return self._tokenizer.encode_turns(prompt.messages)
        except PromptError as cause:
            raise PromptError(f"{prompt.place}: {cause}") from None
