"""LoRAs that span several of the experts' modules, shared out among those modules."""

from itertools import product

import numpy as np

from budwood.checkpoints.experts import ExpertSet, Stack
from budwood.decoder.module_changes import Change, ModuleReader


def add_loras_of_stacks(changes: dict[str, Change], reader: ModuleReader, experts: ExpertSet) -> None:
    for stack, (wrapper, parameter) in _targeted_stacks(reader, experts).items():
        rank, scale = reader.config.rank_and_scale(parameter)
        downs, ups = _take_stacked_lora(reader, wrapper, stack, experts, rank)
        for expert, (down, up) in enumerate(zip(downs, ups * np.float32(scale), strict=True)):
            _share_out(changes, Change(down, up), stack, expert)
    for stack, expert in product(experts.stacks(), range(experts.count)):
        module = stack.joint_module(expert)
        if reader.holds(module, "lora_A.weight"):
            joint = Change()
            reader.read_lora(joint, module, stack.outputs, stack.inputs)
            _share_out(changes, joint, stack, expert)


def _targeted_stacks(reader: ModuleReader, experts: ExpertSet) -> dict[Stack, tuple[str, str]]:
    """Those that `target_parameters` names. Each has the wrapper that holds its LoRA, and its parameter's full name."""
    targeted = {}
    wrapper = experts.module
    for stack in reversed(experts.stacks()):  # PEFT wraps the module once for each, so the first lies deepest
        parameter = reader.full_names[experts.module] + stack.name.removeprefix(experts.module)
        if reader.holds(stack.name, "lora_A.weight"):  # it was a module's whole weight, as Granite's once were
            targeted[stack] = (stack.name, f"{reader.full_names[stack.name]}.weight")
        elif reader.config.targets_parameter(parameter):
            targeted[stack] = (wrapper, parameter)
            wrapper += ".base_layer"
    return targeted


def _take_stacked_lora(
    reader: ModuleReader, wrapper: str, stack: Stack, experts: ExpertSet, rank: int
) -> tuple[np.ndarray, np.ndarray]:
    """[experts, rank, inputs] and [experts, outputs, rank]."""
    is_swapped = not experts.transposed and _has_sides_swapped(reader, wrapper, stack)
    a_side, b_side = (stack.outputs, stack.inputs) if is_swapped else (stack.inputs, stack.outputs)
    a = reader.take_lora(wrapper, "lora_A.weight", experts.count * rank, a_side)
    b = reader.take_lora(wrapper, "lora_B.weight", b_side, rank * experts.count)
    a = a.reshape(experts.count, rank, a_side)
    b = b.reshape(b_side, rank, experts.count).transpose(2, 0, 1)
    return (b.swapaxes(1, 2), a.swapaxes(1, 2)) if is_swapped else (a, b)


def _has_sides_swapped(reader: ModuleReader, wrapper: str, stack: Stack) -> bool:
    """Earlier releases of PEFT took every stack for [experts, inputs, outputs]. Only a square one does not show it."""
    if stack.inputs == stack.outputs or not reader.holds(wrapper, "lora_A.weight"):
        return reader.config.swaps_sides_of_stacks
    return reader.tensors.shape(f"{wrapper}.lora_A.weight")[1:] == (stack.outputs,)


def _share_out(changes: dict[str, Change], joint: Change, stack: Stack, expert: int) -> None:
    """A LoRA on all of a stack's parts, to that expert's modules."""
    for part, modules in enumerate(stack.modules):
        change = changes[modules[expert]]
        rows = stack.rows(part)
        change.down = joint.down
        change.up = None if joint.up is None else joint.up[rows]
        change.magnitude = None if joint.magnitude is None else joint.magnitude[rows]
        change.added_bias = None if joint.added_bias is None else joint.added_bias[rows]
