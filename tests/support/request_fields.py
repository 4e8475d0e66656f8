"""What the server does with each field that the openai package or a client of vLLM may send."""

from typing import get_args

from openai.types.chat.completion_create_params import CompletionCreateParamsStreaming as Chat
from openai.types.completion_create_params import CompletionCreateParamsStreaming as Completion
from typing_extensions import get_type_hints, is_typeddict

CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
OPENAI_TYPES = {CHAT: Chat, TEXT: Completion}
HELLO = {"role": "user", "content": "hello"}
NEEDED = {CHAT: {"messages": [HELLO]}, TEXT: {"prompt": "hello"}}
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
_TOOL = {"name": "f", "arguments": "{}"}

# Other tests show that each of these has its effect.
HONOURED = {
    **{"model": "tiny", "frequency_penalty": 0.5, "presence_penalty": 0.5, "logit_bias": {"5": 1}},
    **{"max_tokens": 3, "n": 2, "seed": 3, "stop": ["a"], "temperature": 0.5, "top_p": 0.5},
    **{"stream": True, "stream_options": {}, "top_k": 5, "min_p": 0.1, "min_tokens": 2},
    **{"repetition_penalty": 1.1, "stop_token_ids": [3], "ignore_eos": True},
    **{"response_format": {"type": "json_object"}, "structured_outputs": {"regex": "a"}},
    **{"prompt_logprobs": 0, "cache_salt": "s"},
    **{"skip_special_tokens": False, "include_stop_str_in_output": True},
    "thinking_token_budget": 9,
    **{"return_token_ids": True, "return_tokens_as_token_ids": True},
}
HONOURED_BY = {
    CHAT: {"messages": [HELLO], "logprobs": True, "top_logprobs": 0, "max_completion_tokens": 3}
    | {"include_reasoning": False},
    TEXT: {"prompt": "a", "logprobs": 1, "echo": True},
}
# Values that leave the answer as it was.
HARMLESS = {
    **{"user": "u", "metadata": {"a": "b"}, "safety_identifier": "s", "service_tier": "flex"},
    **{"store": True, "prediction": {"type": "content", "content": "a"}, "stop": "", "model": ""},
    **{"prompt_cache_key": "k", "prompt_cache_retention": "24h", "parallel_tool_calls": False},
    **{"prompt_cache_options": {"mode": "explicit"}, "verbosity": "medium", "modalities": ["text"]},
    **{"tools": [], "functions": [], "tool_choice": "auto", "function_call": "none", "suffix": ""},
    **{"response_format": {"type": "text"}, "best_of": 1, "echo": False, "stream_options": {}},
    # vLLM's
    **{"request_id": "r", "session_id": "s", "priority": -3, "stream_interval": 4, "top_k": -1},
    **{"use_beam_search": False, "length_penalty": 2.0, "early_stopping": True, "bad_words": []},
    **{"skip_special_tokens": True, "spaces_between_special_tokens": False, "cache_salt": "s"},
    **{"include_stop_str_in_output": False, "truncation_side": "left", "include_reasoning": True},
    **{"add_generation_prompt": True, "continue_final_message": False, "chat_template_kwargs": {}},
    **{"documents": [], "media_io_kwargs": {"video": {}}, "mm_processor_kwargs": {"a": 1}},
    **{"structured_outputs": {}, "guided_decoding_backend": "auto", "thinking_token_budget": -1},
    **{"guided_whitespace_pattern": " ", "logits_processors": [], "vllm_xargs": {}},
    **{"kv_transfer_params": {}, "ec_transfer_params": {}, "routed_experts_prompt_start": 0},
    **{"return_token_offsets": True, "return_mm_kwargs": False, "return_prompt_text": False},
    "watermarking": False,
}
# Values that would change it. Some are honoured with a template that has a use for them.
REFUSED = {
    **{"audio": {"format": "wav", "voice": "ash"}, "modalities": ["text", "audio"], "best_of": 2},
    **{"tools": [{"type": "function"}], "functions": [_TOOL], "function_call": {"name": "f"}},
    **{"tool_choice": "required", "response_format": {"type": "regex"}, "suffix": "a"},
    **{"moderation": {"model": "m"}, "web_search_options": {}, "reasoning_effort": "high"},
    "verbosity": "low",
    # vLLM's
    **{"use_beam_search": True, "bad_words": ["a"], "allowed_token_ids": [1]},
    **{"truncate_prompt_tokens": 2, "add_generation_prompt": False, "continue_final_message": True},
    **{"chat_template": "a", "chat_template_kwargs": {"a": 1}, "documents": [{"text": "a"}]},
    **{"guided_regex": "a", "guided_json": {}},
    **{"logprob_token_ids": [1], "prompt_embeds": "AA=="},
    **{"repetition_detection": {"min_count": 2}, "vllm_xargs": {"a": 1}, "watermarking": True},
    **{"kv_transfer_params": {"a": 1}, "logits_processors": ["a"], "return_prompt_text": True},
}
STREAM_OPTIONS = dict.fromkeys(
    ("include_usage", "include_obfuscation", "continuous_usage_stats"), True
)

ROLES, REFUSED_ROLES = ("system", "developer", "user", "assistant"), ("function",)
MESSAGE = {
    **{"name": "Ann", "refusal": "", "tool_calls": [], "annotations": [{"type": "url_citation"}]},
    **{"reasoning": "a", "reasoning_content": "a", "cache_control": {"type": "ephemeral"}},
}
REFUSED_IN_MESSAGE = {"function_call": _TOOL, "audio": {"id": "1"}}
PARTS = {
    "text": {"text": "hello", "prompt_cache_breakpoint": {"mode": "explicit"}},
    "refusal": {"refusal": "hello"},
    **{kind: {"text": "hello"} for kind in ("input_text", "output_text")},
}
REFUSED_PARTS = ("image_url", "input_audio", "file")


def objects_in(kind):
    """The fields of each TypedDict that an annotation allows."""
    if is_typeddict(kind):
        return [get_type_hints(kind)]
    return [found for argument in get_args(kind) for found in objects_in(argument)]
