"""The draft heads that others have published for popular models."""

import re
import shlex

PUBLISHED_HEADS = {
    "meta-llama/Llama-3.1-8B-Instruct": (
        "yuhuili/EAGLE3-LLaMA3.1-Instruct-8B",
        "lmsys/SGLang-EAGLE3-Llama-3.1-8B-Instruct-SpecForge",
        "z-lab/LLaMA3.1-8B-Instruct-DFlash-UltraChat",
    ),
    "meta-llama/Llama-3.3-70B-Instruct": ("yuhuili/EAGLE3-LLaMA3.3-Instruct-70B",),
    "deepseek-ai/DeepSeek-R1-Distill-Llama-8B": ("yuhuili/EAGLE3-DeepSeek-R1-Distill-LLaMA-8B",),
    "Qwen/Qwen3-1.7B": ("AngelSlim/Qwen3-1.7B_eagle3",),
    "Qwen/Qwen3-4B": ("AngelSlim/Qwen3-4B_eagle3", "z-lab/Qwen3-4B-DFlash-b16"),
    "Qwen/Qwen3-8B": (
        "RedHatAI/Qwen3-8B-speculator.eagle3",
        "AngelSlim/Qwen3-8B_eagle3",
        "z-lab/Qwen3-8B-DFlash-b16",
        "RedHatAI/Qwen3-8B-speculator.dflash",
    ),
    "Qwen/Qwen3-14B": ("AngelSlim/Qwen3-14B_eagle3",),
    "Qwen/Qwen3-32B": ("AngelSlim/Qwen3-32B_eagle3",),
    "google/gemma-4-E2B-it": ("google/gemma-4-E2B-it-assistant",),
    "google/gemma-4-E4B-it": ("google/gemma-4-E4B-it-assistant",),
    "google/gemma-4-12B-it": ("google/gemma-4-12B-it-assistant",),
    "google/gemma-4-26B-A4B-it": ("google/gemma-4-26B-A4B-it-assistant",),
    "google/gemma-4-31B-it": ("google/gemma-4-31B-it-assistant",),
}


def suggest_published_head(model: str) -> str | None:
    """A message with the command that builds `model` with a published head, if it has one."""
    for hub_name, (first_head, *other_heads) in PUBLISHED_HEADS.items():
        if not _is_copy_of(model, hub_name):
            continue
        words = ["redraft", "build", model, "--drafter", first_head, "--out", "engine"]
        message = f"{hub_name} has a published head. To download and use it:\n  {shlex.join(words)}"
        if other_heads:
            message += f"\nOther heads for it: {', '.join(other_heads)}."
        return message
    return None


def _is_copy_of(model: str, hub_name: str) -> bool:
    """A mirror, a folder or a snapshot in the hub's cache is known by the last part of its name."""
    repository = re.escape(hub_name.partition("/")[2])
    pattern = f"(/|--)(Meta-)?{repository}(/snapshots/[0-9a-f]+)?$"
    return re.search(pattern, model, re.IGNORECASE) is not None
