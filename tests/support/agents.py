"""Chat templates that write calls of tools in each format, and a model that makes one."""

from itertools import pairwise

from tokenizers import AddedToken

from tests.support import engines, tiny

_SHOWN = "{% for t in tools or [] %}{{ t.function.name }}:{{ t.function.description }};{% endfor %}"
_CALLS = "{% for c in m.tool_calls or [] %}{% set f = c.function %}CALL{% endfor %}"
_OBJECT = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
_LIST = "{{ '[TOOL_CALLS]START' if loop.first else ', ' }}" + _OBJECT + "{{ ']' if loop.last }}"
_NAMED = "[TOOL_CALLS]{{ f.name }}ID[ARGS]{{ f.arguments | tojson }}"
_THOUGHT = "{{ '<think>' ~ m.reasoning ~ '</think>' if m.reasoning }}"
_XML = (
    "<tool_call>\n<function={{ f.name }}>\n{% for key, value in f.arguments | items %}"
    "<parameter={{ key }}>\n{{ value | tojson if value is sequence and value is not string"
    " else value }}\n</parameter>\n{% endfor %}</function>\n</tool_call>"
)
_GEMMA = (
    "{% macro show(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
    "{% for key in v | sort %}{{ key }}:{{ show(v[key]) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is sequence %}[{% for item in v %}{{ show(item) }}{{ ',' if not loop.last }}"
    "{% endfor %}]{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
    "<|tool_call>call:{{ f.name }}{{ show(f.arguments) }}<tool_call|>"
)
CALLS_BEGIN, CALLS_END, CALL_BEGIN, CALL_END, SEP = (
    f"<\uff5ctool▁{words}\uff5c>"
    for words in ("calls▁begin", "calls▁end", "call▁begin", "call▁end", "sep")
)


def _deepseek(call):
    first, last = (
        f"{{{{ '{CALLS_BEGIN}' if loop.first }}}}",
        f"{{{{ '{CALLS_END}' if loop.last }}}}",
    )
    return first + CALL_BEGIN + call + CALL_END + last


# The prompt's last character tells the model what to do.
_CUE = (
    "{% if add_generation_prompt %}<turn>{% if messages[-1].role == 'tool' %}!"
    "{% elif enable_thinking %}?{% elif tools %}#{% else %}!{% endif %}{% endif %}"
)


def template(call):
    turn = f"<turn>{{{{ m.role[0] }}}}:{_THOUGHT}{{{{ m.content }}}}{_CALLS.replace('CALL', call)}"
    return f"{_SHOWN}{{% for m in messages %}}{turn}<end>{{% endfor %}}{_CUE}"


TEMPLATES = {
    "hermes": template(f"<tool_call>\n{_OBJECT}\n</tool_call>"),
    "llama3_json": template(_OBJECT.replace('"arguments"', '"parameters"')),
    "mistral_v3": template(_LIST.replace("START", " [")),
    "mistral_tekken": template(_LIST.replace("START", "[")),
    "mistral_v11": template(_NAMED.replace("ID", "[CALL_ID]{{ c.id }}")),
    "mistral_v13": template(_NAMED.replace("ID", "")),
    "qwen3_xml": template(_XML),
    "granite": template(_LIST.replace("[TOOL_CALLS]START", "<|tool_call|>[")),
    "gemma4": template(_GEMMA),
    "deepseek_v31": template(_deepseek("{{ f.name }}" + SEP + "{{ f.arguments | tojson }}")),
    # As DeepSeek's own, it takes the arguments only as text.
    "deepseek_v3": template(
        _deepseek("function" + SEP + "{{ f.name }}\n```json\n{{ '' + f.arguments }}\n```")
    ),
}
# As gpt-oss's, it shows only a message's first call, and a thought only under the key `thinking`.
HARMONY = _SHOWN + (
    "{% for m in messages %}{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    "{{ raise_exception('Give one thought') if m.content and m.thinking }}"
    "{% if m.content or m.thinking %}<|start|>assistant<|channel|>analysis<|message|>"
    "{{ m.content or m.thinking }}<|end|>{% endif %}<|start|>assistant to=functions.{{ f.name }}"
    "<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>"
    "{% elif m.role == 'assistant' %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}"
    "<|end|>{% else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
HARMONY_TAGS = ["<|start|>", "<|end|>", "<|channel|>", "<|message|>", "<|constrain|>", "<|call|>"]
TAGS = [
    *map(AddedToken, ("<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>")),
    *(AddedToken(tag, special=True) for tag in ("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]")),
    AddedToken("<|python_tag|>", special=True),
]
_CALL = ["<tool_call>", '\n{"name": "weather", ', '"arguments": {"city"', ': "Oslo"', "}}\n"]
_SCRIPTS = [
    ["#", *_CALL, "</tool_call>", "<end>"],
    ["?", "<think>", "\nLet me", " see.\n", "</think>", "\n\nIt is", " cold.", "<end>"],
    ["!", "Sunny", " today.", "<end>"],
]
WEATHER = {
    "name": "weather",
    "description": "Today's",
    "parameters": {
        "type": "object",
        "properties": {"city": {"enum": ["Oslo", "Lima"]}},
        "required": ["city"],
    },
}
CLOCK = {"name": "clock"}


def as_tools(*functions, **more):
    return [{"type": "function", "function": function | more} for function in functions]


def agent(folder):
    """With tools it asks for Oslo's weather. Told to think, it does, and says "It is cold."
    Otherwise it says "Sunny today."."""
    tokenizer = tiny.byte_tokenizer(TEMPLATES["hermes"])
    tokenizer.add_tokens(TAGS)
    tokenizer.add_tokens([word for _, *words in _SCRIPTS for word in words if word[0] != "<"])
    scripts = [tokenizer.convert_tokens_to_ids(script) for script in _SCRIPTS]
    successors = {a: b for script in scripts for a, b in pairwise(script)}
    model = tiny.save(tiny.reciting_model(successors), folder / "model", tokenizer=False)
    tokenizer.save_pretrained(model)
    built = engines.build(model, folder / "e", "torch", "ngram", max_seq_len=256, kv_cache="paged")
    return engines.open_engine(built, "torch")
