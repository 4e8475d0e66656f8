"""The fields of OpenAI's and vLLM's requests that redraft does not act on.

A field that is neither here nor in a body's own class is refused by name.
"""

# These have no bearing on the answer, whatever their value.
IGNORED_FIELDS = {
    # Labels, records and hints for caches.
    "user",
    "metadata",
    "client_metadata",
    "safety_identifier",
    "store",
    "request_id",
    "session_id",
    "prompt_cache_key",
    "prompt_cache_retention",
    "prompt_cache_options",
    "cache_control",
    # How soon the answer comes, and in what pieces. A prediction is only a draft.
    "service_tier",
    "priority",
    "prediction",
    "stream_interval",
    "include_obfuscation",
    # Settings of a feature that only another field can turn on, where that field is refused.
    "parallel_tool_calls",
    "length_penalty",
    "early_stopping",
    "truncation_side",
    "spaces_between_special_tokens",
    "guided_decoding_backend",
    "guided_whitespace_pattern",
    "media_io_kwargs",
    "mm_processor_kwargs",
    "routed_experts_prompt_start",
    # What a client sends back with an earlier reply.
    "annotations",
    "parsed",
    # What vLLM's own generating routes ignore.
    "return_token_offsets",
    "return_mm_kwargs",
}

# Features that redraft lacks, or that only another route has, with the values that leave them off.
NEUTRAL_VALUES: dict[str, tuple[object, ...]] = {
    "add_generation_prompt": (True,),
    "bad_words": ([],),
    "chat_template_kwargs": ({},),
    "continue_final_message": (False,),
    "documents": ([],),
    "ec_transfer_params": ({},),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "include_reasoning": (True,),
    "kv_transfer_params": ({},),
    "logits_processors": ([],),
    "modalities": (["text"],),
    "return_prompt_text": (False,),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "use_beam_search": (False,),
    "verbosity": ("medium",),
    "vllm_xargs": ({},),
    "watermarking": (False,),
}
