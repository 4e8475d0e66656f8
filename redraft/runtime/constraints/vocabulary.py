"""A model's tokenizer, as llguidance and the host's own rules need it."""

from collections.abc import Sequence
from functools import cache, cached_property

from llguidance import LLTokenizer, TokenizerWrapper

from redraft.runtime.constraints.json_rules import TokenIndex

_SPECIAL_MARK = b"\xff"  # what llguidance puts before a special token's name
_PROPERLY_TOKENIZED = 256  # bytes of a forced text. Only its first token is ever used


class Vocabulary:
    def __init__(self, pipeline: str, size: int, end_tokens: Sequence[int]) -> None:
        """`pipeline` is the text of a tokenizer.json."""
        inner = _TokenizerWithoutSpecials(LLTokenizer(pipeline, size, list(end_tokens), slices=[]))
        self.tokenizer = LLTokenizer(TokenizerWrapper(inner), size, list(end_tokens))

        # The bytes of each token. The mark alone is no special token, but the byte 0xFF.
        self.spellings = [
            text.removeprefix(_SPECIAL_MARK) if len(text) > 1 else text for text in inner.tokens
        ]
        self.token_by_spelling = {text: token for token, text in enumerate(self.spellings)}
        self._special_tokens = {self.spellings[token]: token for token in inner.special_token_ids}

        # Each of these reads the whole vocabulary, and is asked about only a few markers.
        self.tokens_completing = cache(self._tokens_completing)
        self.tokens_along = cache(self._tokens_along)

    @cached_property
    def index(self) -> TokenIndex:
        return TokenIndex(self.spellings)

    def tokens_of(self, text: bytes) -> list[int]:
        """A special token, if the text is one, and otherwise any tokens that spell it."""
        if text in self._special_tokens:
            return [self._special_tokens[text]]
        return self.tokenizer.tokenize_bytes(text)

    def byte_tokens(self, text: bytes) -> list[int]:
        """A token for each byte. A byte that has none becomes an end token, which fits nowhere."""
        end_token = self.tokenizer.eos_token
        return [self.token_by_spelling.get(bytes([byte]), end_token) for byte in text]

    def _tokens_completing(self, marker: bytes, written: bytes) -> list[int]:
        """The tokens that hold all of `marker`, or complete it after its start, `written`."""
        rest = marker[len(written) :]
        return [
            token
            for token, spelling in enumerate(self.spellings)
            if marker in spelling or spelling.startswith(rest)
        ]

    def _tokens_along(self, text: bytes) -> list[int]:
        """The tokens that are a start of `text`, or that start with it."""
        return [
            token
            for token, spelling in enumerate(self.spellings)
            if spelling and (text.startswith(spelling) or spelling.startswith(text))
        ]


class _TokenizerWithoutSpecials:
    """Tokenizes a special token's name as ordinary text.

    llguidance tokenizes the text that a grammar forces. Left to itself it makes a special token of
    a forced "<|im_start|>", allows that token alone, and then refuses it.
    """

    def __init__(self, tokenizer: LLTokenizer) -> None:
        self._tokenizer = tokenizer
        token_ids = range(tokenizer.vocab_size)

        # TokenizerWrapper reads these four.
        self.eos_token_id = tokenizer.eos_token
        self.bos_token_id = None
        self.tokens = [tokenizer.decode_bytes([token]) for token in token_ids]
        self.special_token_ids = [token for token in token_ids if tokenizer.is_special_token(token)]

        self._as_ordinary_tokens = {
            token: tokenizer.greedy_tokenize(tokenizer.decode_str([token]))
            for token in self.special_token_ids
        }

    def __call__(self, text: bytes) -> list[int]:
        start = text[:_PROPERLY_TOKENIZED].decode(errors="ignore").encode()  # in whole characters
        rest = text[len(start) :].decode(errors="ignore")
        tokens = self._tokenizer.tokenize_bytes(start) + self._tokenizer.greedy_tokenize(rest)
        ordinary_tokens = []
        for token in tokens:
            ordinary_tokens += self._as_ordinary_tokens.get(token, [token])
        return ordinary_tokens
