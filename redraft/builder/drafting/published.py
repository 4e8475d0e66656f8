"""The heads that others have published for popular models."""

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
}


def suggestion(model: str) -> str | None:
    """How to use a published head. A mirror or a folder is known by the last part of its name."""
    for name, (first, *others) in PUBLISHED_HEADS.items():
        short = re.escape(name.partition("/")[2])
        if re.search(f"(/|--)(Meta-)?{short}(/snapshots/[0-9a-f]+)?$", model, re.IGNORECASE):
            command = shlex.join(["redraft", "build", model, "--drafter", first, "--out", "engine"])
            also = f"\nOther heads for it: {', '.join(others)}." if others else ""
            return f"{name} has a published head. To download and use it:\n  {command}{also}"
    return None
