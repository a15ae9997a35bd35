"""The experts of one layer. Files hold modules for each, or tensors that stack all; we split those into the former."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from budwood.checkpoints.formats import Slices, Stored
from budwood.checkpoints.matrices import MXFP4_CODES, MXFP4_SCALES
from budwood.checkpoints.tensors import Tensors

# What follows a stack's name in a file, and the role that each piece of that tensor then has in its module
ROLES = {"": "weight", "_bias": "bias", "_blocks": MXFP4_CODES, "_scales": MXFP4_SCALES}


class Stack(NamedTuple):
    """One tensor for all experts: [experts, outputs, inputs]."""

    name: str
    modules: tuple[tuple[str, ...], ...]  # [part][expert]
    part_outputs: int
    inputs: int
    interleaved: bool = False

    @property
    def outputs(self) -> int:
        return len(self.modules) * self.part_outputs

    def joint_module(self, expert: int) -> str:
        """Unsloth has a linear for each expert, with all of the stack's parts, which bitsandbytes can quantise."""
        return f"{self.name}s.{expert}"

    def rows(self, part: int) -> slice:
        if self.interleaved:
            return slice(part, self.outputs, len(self.modules))
        return slice(part * self.part_outputs, (part + 1) * self.part_outputs, 1)


@dataclass(frozen=True)
class ExpertSet:
    module: str
    each: tuple[str, str, str]  # an expert's gate, what that multiplies, and its way back down
    count: int
    hidden: int
    width: int
    transposed: bool  # its stacks of floats are always [experts, inputs, outputs]
    interleaved: bool  # the gate's rows and the others take turns

    def stacks(self) -> tuple[Stack, Stack]:
        gate, up, down = (tuple(f"{self.module}.{index}.{name}" for index in range(self.count)) for name in self.each)
        return (
            Stack(f"{self.module}.gate_up_proj", (gate, up), self.width, self.hidden, self.interleaved),
            Stack(f"{self.module}.down_proj", (down,), self.hidden, self.width),
        )


def split_stacks(tensors: Tensors, experts: ExpertSet) -> None:
    for stack in experts.stacks():
        for ending, role in ROLES.items():
            if stack.name + ending in tensors:
                _split(tensors, stack.name + ending, role, stack, experts)
        for expert in range(experts.count):
            if f"{stack.joint_module(expert)}.bias" in tensors:
                _split_joint_bias(tensors, stack, expert)


def _split_joint_bias(tensors: Tensors, stack: Stack, expert: int) -> None:
    name = f"{stack.joint_module(expert)}.bias"
    tensors.expect(name, stack.outputs)
    bias = tensors.read(name)
    pieces = {
        f"{modules[expert]}.bias": Stored(
            (stack.part_outputs,), tensors.dtype(name), bias[stack.rows(part)].__getitem__
        )
        for part, modules in enumerate(stack.modules)
    }
    tensors.split(name, pieces)


def _split(tensors: Tensors, name: str, role: str, stack: Stack, experts: ExpertSet) -> None:
    stored = tensors.stored(name)
    plain_shape = (experts.count, stack.outputs, stack.inputs)
    transposed_shape = (experts.count, stack.inputs, stack.outputs)
    if role == "weight":
        # Qwen3-VL's were published transposed, and are saved again plain.
        is_transposed = experts.transposed or stored.shape == transposed_shape != plain_shape
        tensors.expect(name, *(transposed_shape if is_transposed else plain_shape))
        shape: tuple[int, ...] = (stack.part_outputs, stack.inputs)
    else:
        is_transposed = False
        tensors.expect(name, experts.count, stack.outputs, *stored.shape[2:])
        shape = (stack.part_outputs, *stored.shape[2:])
    pieces = {}
    for part, modules in enumerate(stack.modules):
        rows = range(stack.outputs)[stack.rows(part)]
        for expert, module in enumerate(modules):
            read = partial(_read_piece, stored, expert, rows, is_transposed)
            pieces[f"{module}.{role}"] = Stored(shape, stored.dtype, read)
    tensors.split(name, pieces)


def _read_piece(stack: Stored, expert: int, rows: range, is_transposed: bool, slices: Slices) -> np.ndarray:
    """`slices` may choose among the rows, and not among the columns."""
    [chosen] = slices or [slice(None)]
    rows = rows[chosen]
    one_expert = slice(expert, expert + 1)
    if is_transposed:
        return stack.read((one_expert,))[0].T[rows.start : rows.stop : rows.step]
    return stack.read((one_expert, slice(rows.start, rows.stop)))[0, :: rows.step]
