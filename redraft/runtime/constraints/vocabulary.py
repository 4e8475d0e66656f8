"""A model's tokenizer, as llguidance and the host's own rules need it."""

from collections.abc import Sequence
from functools import cache, cached_property

from llguidance import LLTokenizer, TokenizerWrapper

from redraft.runtime.constraints.json_rules import TokenIndex

_SPECIAL = b"\xff"  # what llguidance puts before a special token's name
_TOKENIZED_AHEAD = 256  # bytes of a forced text. Only its first token is ever used


class Vocabulary:
    def __init__(self, pipeline: str, size: int, end_tokens: Sequence[int]) -> None:
        spelling_out = _SpellingOut(LLTokenizer(pipeline, size, [*end_tokens], slices=[]))
        self.tokenizer = LLTokenizer(TokenizerWrapper(spelling_out), size, [*end_tokens])
        self.spellings = [
            text.removeprefix(_SPECIAL) if len(text) > 1 else text for text in spelling_out.tokens
        ]
        self._special = {self.spellings[token]: token for token in spelling_out.special_token_ids}
        self.whole_tokens = {text: token for token, text in enumerate(self.spellings)}
        self.finishing = cache(self._finishing)
        self.continuing = cache(self._continuing)

    @cached_property
    def index(self) -> TokenIndex:
        return TokenIndex(self.spellings)

    def tokens_of(self, text: bytes) -> list[int]:
        """A special token, if the text is one, and otherwise any tokens that spell it."""
        if text in self._special:
            return [self._special[text]]
        return self.tokenizer.tokenize_bytes(text)

    def byte_tokens(self, text: bytes) -> list[int]:
        """A token for each byte. A byte that has none becomes an end token, which fits nowhere."""
        return [self.whole_tokens.get(bytes([byte]), self.tokenizer.eos_token) for byte in text]

    def _finishing(self, marker: bytes, begun: bytes) -> list[int]:
        """The tokens that complete `marker` after its start `begun`, or hold all of it."""
        rest = marker[len(begun) :]
        return [
            token
            for token, text in enumerate(self.spellings)
            if marker in text or text.startswith(rest)
        ]

    def _continuing(self, rest: bytes) -> list[int]:
        """The tokens that begin `rest` or begin with it."""
        return [
            token
            for token, text in enumerate(self.spellings)
            if text and (rest.startswith(text) or text.startswith(rest))
        ]


class _SpellingOut:
    """llguidance tokenizes the text that a grammar forces. Left to itself it makes a special token
    of a forced "<|im_start|>", allows that token alone, and then refuses it.

    The attributes are those that TokenizerWrapper reads."""

    def __init__(self, plain: LLTokenizer) -> None:
        self._plain, every = plain, range(plain.vocab_size)
        self.eos_token_id, self.bos_token_id = plain.eos_token, None
        self.tokens = [plain.decode_bytes([token]) for token in every]
        self.special_token_ids = [token for token in every if plain.is_special_token(token)]
        self._letters = {
            token: plain.greedy_tokenize(plain.decode_str([token]))
            for token in self.special_token_ids
        }

    def __call__(self, text: bytes) -> list[int]:
        head = text[:_TOKENIZED_AHEAD].decode(errors="ignore").encode()
        tokens = self._plain.tokenize_bytes(head)
        tokens += self._plain.greedy_tokenize(text[len(head) :].decode(errors="ignore"))
        return [part for token in tokens for part in self._letters.get(token, [token])]
