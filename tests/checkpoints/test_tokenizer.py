"""An engine reads text as its checkpoint does, and a damaged tokenizer is refused by name."""

import json
import os
import shutil
import subprocess
import sys
from unittest import mock

import pytest
import transformers

import redraft
from redraft.checkpoints.tokenization.tokenizer import Tokenizer
from redraft.errors import BuildError, CheckpointError, EngineError, PromptError
from redraft.format.paths import writing
from tests.support import engines, text, tiny
from tests.support.frozen import RELEASES
from tests.support.text import LLAMA_IDS, edit_settings, say

TEXTS = ["Hi", " Hi  Hi\n", "<s>[INST] Hi</s>Hi", "é 語"]
CHAT = [say("system", "é\n"), say("user", "hello world")]


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "model")


def stored(folder):
    Tokenizer.of_checkpoint(folder).save(folder.parent / "stored")
    return Tokenizer(folder.parent / "stored")


@pytest.mark.parametrize("add_prefix_space", [None, False])
@pytest.mark.parametrize("legacy", [True, False])
def test_llamas_settings_are_kept(folder, legacy, add_prefix_space):
    text.save_llama(folder, legacy=legacy, add_prefix_space=add_prefix_space)
    ours, theirs = stored(folder), transformers.AutoTokenizer.from_pretrained(folder)
    assert [ours.encode(each) for each in TEXTS] == [theirs.encode(each) for each in TEXTS]
    chat = ours.encode_turns([say("user", "Hi")])
    assert chat == text.chat_ids(theirs, [say("user", "Hi")])
    assert chat[1] == LLAMA_IDS["▁[" if legacy and add_prefix_space is None else "["]


def test_code_llama_still_fills_in_the_middle(folder):
    text.save_llama(folder, transformers.CodeLlamaTokenizer)
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    found = stored(folder).encode("Hi<FILL_ME>Hi")
    assert found == theirs.encode("Hi<FILL_ME>Hi") and found[-1] == theirs.middle_id


@pytest.mark.parametrize("named", ["LlamaTokenizerFast", "LlamaTokenizer", "GemmaTokenizer"])
def test_bytes_under_the_name_of_a_sentencepiece_class(folder, named):
    edit_settings(folder, tokenizer_class=named)
    ours = stored(folder)
    assert ours.encode("How are you") == [*b"How are you"]
    assert ours.decode(b"How are you") == "How are you"


def test_sentencepiece_under_the_name_of_a_byte_level_class(folder):
    text.save_llama(folder, tokenizer_class="Qwen2Tokenizer")
    assert stored(folder).encode("Hi Hi") == [LLAMA_IDS["▁Hi"]] * 2


@pytest.mark.parametrize(
    ("name", "old", "new", "what"),
    [
        ("tokenizer.json", '"always"', '"first"', "ids to a text"),
        ("tokenizer.json", '"start": 1', '"start": 0', "text for the same ids"),
        ("tokenizer_config.json", '"eos_token": "</s>"', '"eos_token": "<s>"', "ids to its tokens"),
        ("chat_template.jinja", "[/INST]", "[/INST] ", "ids to a chat"),
    ],
)
def test_the_build_proves_what_it_stores(folder, tmp_path, name, old, new, what):
    text.save_llama(folder, legacy=True)
    save = transformers.LlamaTokenizer.save_pretrained

    def lossy_save(self, place):
        save(self, place)
        (place / name).write_text((place / name).read_text().replace(old, new))

    with (
        mock.patch.object(transformers.LlamaTokenizer, "save_pretrained", lossy_save),
        pytest.raises(BuildError, match=f"gives other {what}"),
    ):
        engines.build(folder, tmp_path / "engine", "torch")
    assert not (tmp_path / "engine").exists()


def edit_pipeline(folder, **changes):
    path = folder / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


UNDEFINED_TOKEN = {  # the tokenizers library panics at this
    "type": "TemplateProcessing",
    "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}],
    "pair": [],
    "special_tokens": {},
}


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda f: (f / "tokenizer.json").write_text("{"), "tokenizer.json is not valid JSON"),
        (lambda f: (f / "tokenizer_config.json").write_text("[]"), "config.json does not hold"),
        (lambda f: (f / "added_tokens.json").write_text(""), "added_tokens.json is not valid"),
        (lambda f: (f / "tokenizer.json").rename(f / "vocab.json"), "no merges.txt"),
        (lambda f: (f / "chat_template.jinja").write_bytes(b"\xff"), "UnicodeDecodeError"),
        (lambda f: edit_settings(f, model_max_length="long"), "TypeError"),
        (lambda f: edit_settings(f, eos_token=7), "eos_token"),
        (lambda f: edit_settings(f, padding_side="top"), "Padding side"),
        (lambda f: edit_pipeline(f, post_processor=UNDEFINED_TOKEN), "PanicException"),
    ],
)
def test_damage_is_named(folder, damage, cause):
    damage(folder)
    with pytest.raises(CheckpointError, match=cause) as refusal:
        Tokenizer.of_checkpoint(folder)
    assert str(folder) in str(refusal.value)


def test_a_tokenizer_that_cannot_be_written_or_reopened(folder, tmp_path):
    (tmp_path / "out" / "tokenizer.json").mkdir(parents=True)
    with (
        pytest.raises(BuildError, match="Cannot write .*out: Is a dir"),
        writing(tmp_path / "out", "--out"),
    ):
        Tokenizer.of_checkpoint(folder).save(tmp_path / "out")
    edit_pipeline(folder, model={"type": "OfANewerLibrary"})
    with pytest.raises(EngineError, match="Cannot load the tokenizer.*Rebuild"):
        Tokenizer(folder)


def test_a_tokenizer_that_fails_on_one_prompt(folder, tmp_path):
    vocab = {"HowĠareĠyou": 0, "<end>": 1, "<turn>": 2}
    edit_pipeline(folder, model={"type": "WordLevel", "vocab": vocab, "unk_token": "?"})
    with redraft.Engine(engines.build(folder, tmp_path / "engine", "torch")) as engine:
        assert engine.generate("How are you")[0].stats.prompt_tokens == 1
        with pytest.raises(PromptError, match="tokenizer fails on this prompt.*UNK"):
            engine.generate("Who")


def test_padding_and_truncation_in_the_file_touch_no_prompt(folder):
    theirs = tiny.byte_tokenizer()
    theirs.backend_tokenizer.enable_truncation(2)
    theirs.backend_tokenizer.enable_padding(length=30, pad_token="<end>")
    theirs.backend_tokenizer.save(str(folder / "tokenizer.json"))
    ours = stored(folder)
    assert ours.encode_turns([say("user", "<end>")]) == [tiny.TURN, *b"<end>", tiny.TURN]
    assert ours.encode("abc") == [*b"abc"]


@pytest.mark.parametrize(
    "template",
    [
        tiny.TEMPLATE + "{{ eos_token }}",
        "{% set n = namespace(a=1) %}\n  {% set n.a = 2 %}{{ n.a }}" + tiny.TEMPLATE,
        "{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}" + tiny.TEMPLATE,
        tiny.TEMPLATE + "{{ 'é<' | tojson }}",
        "{% generation %}a{% endgeneration %}" + tiny.TEMPLATE,
    ],
)
def test_a_chat_is_rendered_as_by_transformers(template, tmp_path):
    original = tiny.byte_tokenizer(template)
    original.save_pretrained(tmp_path / "model")
    tokenizer = stored(tmp_path / "model")
    expected = original.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False)
    assert tokenizer.render_chat(CHAT) == expected
    assert tokenizer.encode("hello world<end>é") == original.encode("hello world<end>é")


def test_a_template_stays_in_its_sandbox(checkpoint):
    tokenizer = Tokenizer(checkpoint)
    tokenizer.use_template("{{ messages.__class__.__mro__[1].__subclasses__() }}")
    with pytest.raises(PromptError):
        tokenizer.render_chat(CHAT)


def test_a_released_engine_that_has_a_tokenizer_summary_reads_text_as_it_says():
    folder = RELEASES[1] / "engines" / "torch-ngram-two-ranks"
    summary = json.loads((folder / "tokenizer_summary.json").read_text())
    tokenizer = Tokenizer(folder)
    assert tokenizer.end_token == summary["eos_token_id"]
    assert tokenizer.encode_turns([say("user", "a<end>")]) == [tiny.TURN, *b"a<end>", tiny.TURN]


def test_an_engines_folder_need_not_have_a_name_in_utf8(folder, tmp_path):
    stored(folder)
    renamed = (tmp_path / "stored").rename(tmp_path / os.fsdecode(b"caf\xe9"))
    assert Tokenizer(renamed).encode("abc") == [*b"abc"]


@pytest.mark.slow
def test_a_first_answer_imports_neither_onnx_nor_torchs_compiler(engine_folder):
    program = (
        "import sys, redraft; assert 'torch' not in sys.modules; "
        "engine = redraft.Engine(sys.argv[1]); "
        "engine.generate([[{'role': 'user', 'content': 'a'}]]); "
        "print(*{'onnx', 'torch._dynamo'} & sys.modules.keys(), end='')"
    )
    assert subprocess.check_output([sys.executable, "-c", program, engine_folder]) == b""
