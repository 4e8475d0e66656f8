"""An engine's inputs and outputs, as the manifest declares them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

MAX_LOGPROBS = 20

# Who reads and writes a tensor, which decides where the runtime keeps it.
Role = Literal[
    "upload",  # written by the host before each step
    "readback",  # read by the host after each step
    "setting",  # a row for each seq_slot, written when the request needs it
    "table",  # written by the host in the steps that read it
    "range",  # 0, 1, 2 and so on: an input that carries a length
    "tree",  # an output of one step that is an input of the next
    "cache",
    "state",  # of a recurrent layer: a row for each request, which the graph only reads
    "fresh",  # what each node adds to a cache or a state that the graph only reads
    "result",  # stays on the device
    "scratch",  # an output that nothing reads. It needs only an address
]


def lookahead(max_nodes: int, draft_len: int) -> int:
    """The cache slots that a step or a draft may write past a request's tokens."""
    return max(max_nodes, draft_len)


def separate_names(cache: str) -> tuple[str, str]:
    """What a plan calls the keys and the values of a cache such as past_key_value_0."""
    return cache.replace("key_value", "key"), cache.replace("key_value", "value")


class Bounds(NamedTuple):
    min: int
    opt: int
    max: int


# An optimisation profile: the bounds of each named axis.
Profile = Mapping[str, Bounds]


@dataclass(frozen=True)
class TensorSpec:
    name: str
    dtype: str  # as torch names it
    axes: tuple[int | str, ...]  # a fixed size, or the name of a dynamic axis
    role: Role
    feeds: str | None = None  # for an output, the input that it becomes in the next step

    def shape(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(sizes[axis] if isinstance(axis, str) else axis for axis in self.axes)

    def bounds(self, profile: Profile) -> list[tuple[int, ...]]:
        """Return the smallest, the typical and the largest shape."""
        return [
            self.shape({axis: bounds.min for axis, bounds in profile.items()}),
            self.shape({axis: bounds.opt for axis, bounds in profile.items()}),
            self.shape({axis: bounds.max for axis, bounds in profile.items()}),
        ]


@dataclass(frozen=True)
class Signature:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    profiles: dict[str, Profile]  # in the order of the plan's profiles

    @property
    def tensors(self) -> dict[str, TensorSpec]:
        return {spec.name: spec for spec in (*self.inputs, *self.outputs)}

    @property
    def largest(self) -> dict[str, int]:
        """Each axis's greatest size in any profile."""
        profiles = list(self.profiles.values())
        return {axis: max(profile[axis].max for profile in profiles) for axis in profiles[0]}
