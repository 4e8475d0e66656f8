"""The fields of OpenAI's and vLLM's requests that redraft does not act on.

A field that is neither here nor in a body's own class is refused by name.
"""

# These have no bearing on the answer, whatever their value.
IGNORED = {
    # Labels, records and hints for caches
    *("user", "metadata", "safety_identifier", "store", "request_id", "session_id"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options", "cache_control"),
    # How soon the answer comes, and in what pieces. A prediction is only a draft.
    *("service_tier", "priority", "prediction", "stream_interval", "include_obfuscation"),
    # Settings of features that another field must turn on, and that field is refused
    *("parallel_tool_calls", "length_penalty", "early_stopping", "truncation_side"),
    *("spaces_between_special_tokens", "guided_decoding_backend", "guided_whitespace_pattern"),
    *("media_io_kwargs", "mm_processor_kwargs", "routed_experts_prompt_start"),
    # What a client sends back with an earlier reply, and what vLLM's generating routes ignore
    *("annotations", "parsed", "return_token_offsets", "return_mm_kwargs"),
}

# Features that we lack, or that only another route has, with the values that ask for none of them.
NEUTRAL: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("tools", "functions", "documents"), ([],)),
    **dict.fromkeys(("bad_words", "logits_processors"), ([],)),
    **dict.fromkeys(("chat_template_kwargs", "vllm_xargs"), ({},)),
    **dict.fromkeys(("kv_transfer_params", "ec_transfer_params"), ({},)),
    **dict.fromkeys(("use_beam_search", "include_stop_str_in_output", "watermarking"), (False,)),
    **dict.fromkeys(("echo", "continue_final_message", "return_prompt_text"), (False,)),
    **dict.fromkeys(("skip_special_tokens", "add_generation_prompt", "include_reasoning"), (True,)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    "thinking_token_budget": (-1,),
    "suffix": ("",),
}
