"""An adapter's tensors, matched to the modules of a base. What does not match is refused."""

from collections.abc import Mapping

from budwood.checkpoints.peft_config import LoraConfig
from budwood.checkpoints.tensors import Tensors
from budwood.decoder.architecture import LAYER_EMBEDDING, Architecture
from budwood.decoder.expert_changes import add_loras_of_stacks
from budwood.decoder.module_changes import Change, ModuleReader
from budwood.errors import LoadError


class AdapterChanges(dict[str, Change]):
    """By module. `vocabulary` is the adapter's, which may differ from the base's."""

    def __init__(self, changes: Mapping[str, Change], name: str, vocabulary: int) -> None:
        super().__init__(changes)
        self.name = name
        self.vocabulary = vocabulary


def read_changes(tensors: Tensors, config: LoraConfig, architecture: Architecture, base: str) -> AdapterChanges:
    reader = ModuleReader(tensors, config, architecture, base)
    everywhere = reader.read_all()
    for experts in architecture.modules.expert_sets:
        add_loras_of_stacks(everywhere, reader, experts)
    changes = {module: change for module, change in everywhere.items() if not change.is_empty}
    if reader.unused:
        stored_name = next(iter(reader.unused.values()))
        raise LoadError(f"{config.name} holds {stored_name}, which matches nothing that it targets in {base}.")
    if not changes:
        raise LoadError(f"{config.name} holds no tensors for the text model.")
    for module in reader.token_modules:
        if architecture.tied and reader.tied_weight is not None and module != LAYER_EMBEDDING:
            change = changes.setdefault(module, Change())
            if change.weight is None:
                change.weight = reader.tied_weight
        has_weight = module in changes and changes[module].weight is not None
        if reader.vocabulary != architecture.vocabulary and not has_weight:
            raise LoadError(
                f"{config.name} has {reader.vocabulary} tokens and {base} has {architecture.vocabulary},"
                f" but it holds no weights for {module}."
            )
    return AdapterChanges(changes, config.name, reader.vocabulary)
