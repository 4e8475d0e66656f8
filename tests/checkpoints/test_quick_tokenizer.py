"""An engine starts without transformers, and reads text just as transformers would."""

import subprocess
import sys

import pytest

from redraft.checkpoints.tokenization.quick_tokenizer import SUMMARY, QuickTokenizer
from redraft.checkpoints.tokenization.tokenizer import Tokenizer
from redraft.errors import PromptError
from tests.support import tiny

CHAT = [{"role": "system", "content": "é\n"}, {"role": "user", "content": "hello world"}]


@pytest.mark.parametrize(
    ("template", "needs_transformers"),
    [
        (tiny.TEMPLATE + "{{ eos_token }}", False),
        ("{% set n = namespace(a=1) %}\n  {% set n.a = 2 %}{{ n.a }}" + tiny.TEMPLATE, False),
        ("{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}" + tiny.TEMPLATE, False),
        (tiny.TEMPLATE + "{{ 'é<' | tojson }}", True),
        ("{% generation %}a{% endgeneration %}" + tiny.TEMPLATE, True),
    ],
)
def test_a_chat_is_rendered_as_by_transformers(template, needs_transformers, tmp_path):
    (theirs := tiny.byte_tokenizer(template)).save_pretrained(tmp_path / "checkpoint")
    Tokenizer.of_checkpoint(tmp_path / "checkpoint").save(tmp_path)
    ours = Tokenizer(tmp_path)
    expected = theirs.apply_chat_template(CHAT, add_generation_prompt=True, tokenize=False)
    assert isinstance(ours._inner, QuickTokenizer) and ours.render_chat(CHAT) == expected
    assert ("whole" in vars(ours._inner)) == needs_transformers
    assert ours.encode("hello world<end>é") == theirs.encode("hello world<end>é")
    (tmp_path / SUMMARY).unlink()  # as in an older engine
    assert Tokenizer(tmp_path).render_chat(CHAT) == expected


def test_a_template_stays_in_its_sandbox(engine_folder):
    tokenizer = Tokenizer(engine_folder)
    tokenizer.use_template("{{ messages.__class__.__mro__[1].__subclasses__() }}")
    with pytest.raises(PromptError):
        tokenizer.render_chat(CHAT)


def test_a_first_answer_imports_neither_transformers_nor_onnx(engine_folder):
    program = (
        "import sys, redraft; engine = redraft.Engine(sys.argv[1]); "
        "engine.generate([[{'role': 'user', 'content': 'a'}]]); "
        "print(*{'transformers', 'onnx', 'torch._dynamo'} & sys.modules.keys(), end='')"
    )
    assert subprocess.check_output([sys.executable, "-c", program, engine_folder]) == b""
