"""A LoRA on the stacks in which transformers keeps a layer's experts: PEFT's target_parameters.

With E experts and rank r, a stack's lora_A is [E * r, in], with each expert's rows together. Its
lora_B is [out, r * E], with the experts' columns in turn.
"""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import count

from torch import Tensor

from redraft.checkpoints.lora import STACKED_TENSOR, STACKS, Lora
from redraft.checkpoints.stacked_experts import rows_by_projection

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class _StackUpdate:
    """What an adapter does to one stack, whose matrices are [outputs, inputs]."""

    name: str  # such as "gate_up_proj"
    a_name: str
    b_name: str
    experts: int
    outputs: int
    inputs: int
    scale: float
    flipped: bool = False  # B @ A is [inputs, outputs]


@dataclass(frozen=True)
class ExpertUpdate:
    """What an adapter does to one matrix of one expert."""

    read: Callable[[str], Tensor]  # of the adapter's tensors
    stack: _StackUpdate
    expert: int
    rows: slice  # of the expert's matrix in the stack

    def apply_to(self, weight: Tensor, *, transposed: bool) -> Tensor:
        """Return the merged matrix in fp32. No family with experts is `transposed`."""
        stack = self.stack
        a = self.read(stack.a_name).chunk(stack.experts)[self.expert].float()
        b = self.read(stack.b_name)[:, self.expert :: stack.experts].float()
        left, right = (a.t(), b.t()) if stack.flipped else (b, a)
        return weight.float() + stack.scale * (left[self.rows] @ right)


def expert_updates(
    lora: Lora, plain_name: Callable[[str], str | None], shapes: Shapes, *, interleaved: bool
) -> dict[str, ExpertUpdate]:
    """Return an update for each matrix of each expert that the adapter's stacks change.

    `shapes` are the model's tensors. If `interleaved`, the rows of gate and up alternate.
    """
    read = lru_cache(maxsize=2)(lora.files.read)  # every expert needs a part of the same two
    matches = filter(None, map(STACKED_TENSOR.fullmatch, lora.files.stored))
    updates = {}
    for module in sorted({match["module"] for match in matches}):
        plain_module = plain_name(module)
        if plain_module is None:
            continue
        stacks = _stack_updates(lora, module, plain_module, shapes)
        for stack in _oriented(lora, stacks, interleaved=interleaved):
            projections = rows_by_projection(stack.name, stack.outputs, interleaved=interleaved)
            for projection, rows in projections.items():
                for expert in range(stack.experts):
                    name = f"{plain_module}.{expert}.{projection}.weight"
                    updates[name] = ExpertUpdate(read, stack, expert, rows)
    return updates


def _stack_updates(
    lora: Lora, module: str, plain_module: str, shapes: Shapes
) -> list[_StackUpdate]:
    """Find the tensors of each stack that the config targets in one layer's experts."""
    down_name = f"{plain_module}.{{}}.down_proj.weight"
    experts = next(index for index in count() if down_name.format(index) not in shapes)
    if not experts:
        raise lora.mismatch(f"changes {module}, which the model lacks")
    width, size = shapes[down_name.format(0)]
    matrix_shapes = {"gate_up_proj": (2 * size, width), "down_proj": (width, size)}

    # PEFT wraps the module once for each stack, so the last is the outermost.
    targeted = [stack for stack in reversed(STACKS) if lora.targets_parameter(f"{module}.{stack}")]
    wrappers = [f"base_model.model.{module}" + ".base_layer" * n for n in range(len(targeted))]
    expected = {f"{wrapper}.lora_{factor}.weight" for wrapper in wrappers for factor in "AB"}
    stored = lora.files.stored
    own_name = re.compile(rf"base_model\.model\.{re.escape(module)}\.(base_layer|lora_).*")
    if odd_names := expected ^ set(filter(own_name.fullmatch, stored)):
        raise lora.mismatch(f"disagrees with its target_parameters about {min(odd_names)}")

    stacks = []
    for stack, wrapper in zip(targeted, wrappers, strict=True):
        a_name = f"{wrapper}.lora_A.weight"
        a_rows = stored[a_name].shape[0] if stored[a_name].shape else 0
        scale = lora.scale(f"{module}.{stack}", rank=max(a_rows // experts, 1))
        b_name = f"{wrapper}.lora_B.weight"
        stacks.append(_StackUpdate(stack, a_name, b_name, experts, *matrix_shapes[stack], scale))
    return stacks


def _oriented(lora: Lora, stacks: list[_StackUpdate], *, interleaved: bool) -> list[_StackUpdate]:
    """Check the tensors' shapes, and tell from them which way round the products are.

    Before its release 0.19, PEFT took every stack for [E, in, out], which only an interleaved one
    is. The release matters only if the matrices are square, so that both ways fit.
    """
    likelier = lora.peft_version < (0, 19) and not interleaved
    for flipped in (likelier, not likelier):
        oriented = [replace(stack, flipped=flipped) for stack in stacks]
        if all(_fits(lora, stack) for stack in oriented):
            return oriented
    names = [name for stack in stacks for name in (stack.a_name, stack.b_name)]
    found = {name: list(lora.files.stored[name].shape) for name in names}
    raise lora.mismatch(f"has shapes that do not suit the model's experts: {found}")


def _fits(lora: Lora, stack: _StackUpdate) -> bool:
    a_shape = lora.files.stored[stack.a_name].shape
    b_shape = lora.files.stored[stack.b_name].shape
    outputs, inputs = stack.outputs, stack.inputs
    if stack.flipped:
        outputs, inputs = inputs, outputs
    ranks = a_shape[0] if a_shape else 0  # of all the experts together
    is_even = ranks > 0 and ranks % stack.experts == 0
    return is_even and a_shape == (ranks, inputs) and b_shape == (outputs, ranks)
