from unittest import mock

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer as Inner
from tokenizers import decoders, models

from redraft.checkpoints.tokenization.tokenizer import Tokenizer
from redraft.runtime.outputs.stop_automaton import automaton_for
from redraft.runtime.outputs.text import Detokenizer, StopStrings
from tests.support import tiny


@pytest.fixture(scope="module")
def byte_level(checkpoint):
    return Tokenizer(checkpoint)


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    """As Llama 2's: it falls back to bytes, and drops the text's first space."""
    vocab = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"▁hello": 256, "▁": 257}
    inner = Inner(models.BPE(vocab, [], byte_fallback=True))
    steps = [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1),
    ]
    inner.decoder = decoders.Sequence(steps)
    folder = tmp_path_factory.mktemp("sentencepiece")
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner).save_pretrained(folder)
    return Tokenizer(folder)


def pieces(tokenizer, prompt, tokens):
    detokenizer = Detokenizer(tokenizer, prompt)
    return [*map(detokenizer.push, tokens), detokenizer.flush()]


@given(st.text("aé語😀 ", max_size=30), st.sampled_from(["x", "😀"]))
def test_a_character_is_never_shown_in_halves(byte_level, sentencepiece, text, prompt):
    for tokenizer in (byte_level, sentencepiece):
        shown = pieces(tokenizer, list(prompt.encode()), text.encode())
        assert [piece for piece in shown if piece] == list(text)


@given(st.lists(st.sampled_from([*"a😀é".encode(), 0xFF, 256, tiny.END, 280]), max_size=90))
def test_any_tokens_join_to_their_decoding(byte_level, tokens):
    assert "".join(pieces(byte_level, [97], tokens)) == byte_level.decode(tokens)


def test_a_word_keeps_the_space_before_it(sentencepiece):
    assert "".join(pieces(sentencepiece, [256], [256, 257, 256])) == " hello  hello"


@pytest.mark.parametrize("token", [97, 0xF0, tiny.END])
def test_work_per_token_is_bounded(byte_level, token):
    with mock.patch.object(byte_level, "decode", wraps=byte_level.decode) as decode:
        text = "".join(pieces(byte_level, [97] * 500, [token] * 500 + [*"😀".encode()]))
    assert max(len(call.args[0]) for call in decode.call_args_list) <= 32
    assert text == byte_level.decode([token] * 500) + "😀"


@given(
    st.lists(st.text("ab", max_size=3), max_size=12),
    st.lists(st.text("ab", min_size=1, max_size=5), max_size=3),
)
def test_stop_strings_match_a_search_of_the_whole_text(parts, stops):
    matcher, shown, text = StopStrings(automaton_for(tuple(stops)) if stops else None), "", ""
    for part in parts:
        shown, text = shown + matcher.push(part, armed=True), text + part
        if found := [text.find(stop) for stop in stops if stop in text]:
            assert matcher.has_stopped and shown == text[: min(found)]
            return
        held = min(
            i
            for i in range(len(text) + 1)
            if i == len(text) or any(s.startswith(text[i:]) for s in stops)
        )
        assert not matcher.has_stopped and shown == text[:held]
    assert shown + matcher.flush() == text
