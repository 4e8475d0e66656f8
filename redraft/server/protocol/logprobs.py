"""Log-probabilities, in the three shapes that replies give them."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import islice

from redraft.checkpoints.tokenization.tokenizer import Tokenizer
from redraft.errors import OptionError
from redraft.runtime.inputs.encoding import Encoded
from redraft.runtime.outputs.results import TokenLogprobs
from redraft.runtime.outputs.stream import OutputStream
from redraft.runtime.params import SamplingParams
from redraft.server.protocol.objects import Json

_LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for -inf, which JSON lacks
MAX_LOGPROBS_IN_A_REPLY = 500_000  # each takes about 100 bytes, and 800 while the reply is made


def within_reply_limit(
    params: SamplingParams, prompts: Sequence[Encoded], n: int, max_seq_len: int
) -> SamplingParams:
    """Refuse a reply that could be too large. With no max_tokens, set the most that fit."""
    room = MAX_LOGPROBS_IN_A_REPLY
    if params.prompt_logprobs is not None:
        room -= n * sum(prompt.length for prompt in prompts) * (params.prompt_logprobs + 1)
    longest = max_seq_len - min(prompt.length for prompt in prompts)
    fitting = longest if room >= 0 else -1
    if params.logprobs is not None:
        fitting = min(fitting, room // (n * len(prompts) * (params.logprobs + 1)))
    if params.max_tokens is None and max(params.min_tokens, 1) <= fitting < longest:
        return replace(params, max_tokens=fitting)
    if fitting < (longest if params.max_tokens is None else min(params.max_tokens, longest)):
        raise OptionError(
            f"The reply could hold over {MAX_LOGPROBS_IN_A_REPLY:,} log-probabilities. Lower "
            "logprobs, prompt_logprobs, n or max_tokens, or send fewer prompts at once."
        )
    return params


class Logprobs:
    def __init__(self, tokenizer: Tokenizer, spell_as_ids: bool) -> None:
        self._bytes_of, self._spell_as_ids = cache(tokenizer.bytes_of), spell_as_ids
        self._special = tokenizer.special_tokens

    def of_chat(self, entries: Sequence[TokenLogprobs]) -> Json:
        def described(token: int, logprob: float) -> Json:
            spelt = {"token": self._spell(token), "bytes": [*self._bytes_of(token)]}
            return {**spelt, "logprob": max(logprob, _LEAST_LOGPROB)}

        content = [
            described(entry.token_id, entry.logprob)
            | {"top_logprobs": [described(*pair) for pair in entry.top.items()]}
            for entry in entries
        ]
        return {"content": content}

    def of_text(self, entries: Sequence[TokenLogprobs], offset: int) -> tuple[Json, int]:
        """For tokens that begin at `offset` in the text. Also return where they end."""
        offsets = []
        for entry in entries:
            offsets.append(offset)
            offset += self._characters(entry.token_id)
        return self._columns([entry.token_id for entry in entries], entries, offsets), offset

    def of_echo(self, tokens: Sequence[int], output: OutputStream, text: str, count: int) -> Json:
        """As `of_text`, for a prompt. A tokenizer may have put more before it than `text` has."""
        offsets = []
        offset = 0
        for token in tokens:
            offsets.append(min(offset, len(text)))
            if text.startswith(self._special.get(token, ""), offset):
                is_added_space = (
                    not offset and self._bytes_of(token)[:1] == b" " != text[:1].encode()
                )
                offset += self._characters(token) - is_added_space
        return self._columns(tokens, output.prompt_logprobs or (), offsets, count)

    def of_prompt(self, output: OutputStream, count: int) -> list[Json | None]:
        """vLLM's shape. The rank of a token that is not among the likeliest is not known."""

        def ranked(entry: TokenLogprobs) -> Json:
            ranks = {token: rank for rank, token in enumerate(entry.top, start=1)}
            return {
                str(t): {"logprob": x, "rank": ranks.get(t), "decoded_token": self._spell(t)}
                for t, x in ({entry.token_id: 0.0} | _likeliest(entry, count)).items()
            }

        return [None if entry is None else ranked(entry) for entry in output.prompt_logprobs or ()]

    def _columns(
        self,
        tokens: Sequence[int],
        entries: Sequence[TokenLogprobs | None],
        offsets: list[int],
        count: int | None = None,
    ) -> Json:
        def spelt(entry: TokenLogprobs) -> dict[str, float]:
            return {self._spell(token): x for token, x in _likeliest(entry, count).items()}

        return {
            "tokens": [*map(self._spell, tokens)],
            "token_logprobs": [entry and max(entry.logprob, _LEAST_LOGPROB) for entry in entries],
            "top_logprobs": [entry and spelt(entry) for entry in entries],
            "text_offset": offsets,
        }

    def _characters(self, token: int) -> int:
        """A character counts where it begins, and the bytes that continue one are 10xxxxxx."""
        return sum(byte >> 6 != 2 for byte in self._bytes_of(token))

    def _spell(self, token: int) -> str:
        if self._spell_as_ids:
            return f"token_id:{token}"
        raw = self._bytes_of(token)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)


def _likeliest(entry: TokenLogprobs, count: int | None) -> dict[int, float]:
    """The first `count` alternatives, and the token itself."""
    found = dict(islice(entry.top.items(), count)) | {entry.token_id: entry.logprob}
    return {token: max(logprob, _LEAST_LOGPROB) for token, logprob in found.items()}
