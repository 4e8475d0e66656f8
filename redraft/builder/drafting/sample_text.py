"""A short chat, on which a build can try a drafter."""

import torch
from torch import Tensor

from redraft.checkpoints.checkpoint import Checkpoint

_TOKENS = 192
_QUESTION = "How does a thermostat work? Show it in Python too."
_ANSWER = """A thermostat measures the temperature of a room and compares it with the temperature \
that you have set. If the room is too cold, it turns the heating on. When the room is warm enough, \
it turns the heating off again. To keep it from switching all the time, it waits until the \
difference is about half a degree.

```python
def heating_on(temperature, target, was_on):
    if temperature < target - 0.5:
        return True
    if temperature > target + 0.5:
        return False
    return was_on
```

For example, with a target of 20 degrees, the heating starts at 19.5 and stops at 20.5."""


def sample_text(checkpoint: Checkpoint) -> Tensor:
    """The chat's token ids, or random ones if the checkpoint has no tokenizer."""
    count = min(_TOKENS, checkpoint.config.max_positions)
    vocab_size = checkpoint.config.decoder.vocab_size
    tokenizer = checkpoint.load_tokenizer()
    if tokenizer is None:
        return torch.randint(vocab_size, (count,), generator=torch.Generator().manual_seed(0))
    tokens = tokenizer.encode_turns([{"role": "user", "content": _QUESTION}])
    tokens += tokenizer.encode(_ANSWER, add_special_tokens=False)
    return torch.tensor(tokens[:count]).clamp(max=vocab_size - 1)
