"""Which of transformers' classes runs a checkpoint."""

import re
from typing import Any

import transformers
from transformers.models.auto import modeling_auto

from budwood.checkpoints.locate import Source
from budwood.checkpoints.pretrained import outline_of, read_config
from budwood.errors import LoadError

GENERATING_TASKS = ("CausalLM", "ConditionalGeneration")  # as in LlamaForCausalLM
# Their vision towers cannot be built without timm, and text has no use for them.
TEXT_PART_ONLY = ("gemma3n",)
_TOWER = re.compile(r"(model\.)?(visual|vision_\w+|audio_\w+|embed_vision|embed_audio|multi_modal_projector)\.")


def is_in_tower(name: str) -> bool:
    """Whether a tensor serves only images or sound, so that it cannot change what text gives."""
    return bool(_TOWER.match(name))


def outline_for_text(source: Source, remote_code: bool) -> Any:
    """The model with no weights: the wrapper that `architectures` names, or else the causal class of its config."""
    config = read_config(source, remote_code)
    if remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", {}):
        return outline_of(transformers.AutoModelForCausalLM, config, remote_code)
    named = config.architectures[0] if config.architectures else ""
    _refuse_other_tasks(source, named, config)
    if config.model_type in TEXT_PART_ONLY:
        text_config = config.get_text_config()
        if hasattr(config, "quantization_config"):
            text_config.quantization_config = config.quantization_config
        return outline_of(transformers.AutoModelForCausalLM, text_config, remote_code)
    if named == modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES.get(config.model_type):
        return outline_of(transformers.AutoModelForMultimodalLM, config, remote_code)
    return outline_of(transformers.AutoModelForCausalLM, config, remote_code)


def _refuse_other_tasks(source: Source, named: str, config: Any) -> None:
    if config.is_encoder_decoder:
        kind = named or config.model_type
        raise LoadError(f"{source.name} is an encoder-decoder model ({kind}), and budwood runs causal language models.")
    task = re.search(r"For([A-Z]\w+)", named)
    if task and task[1] not in GENERATING_TASKS:
        raise LoadError(f"{source.name} is a {named}, and budwood runs causal language models.")
