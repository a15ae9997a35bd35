"""Models with towers for images or sound, in the layouts that their publishers use."""

import json
import re
import shutil

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file, save_file
from support import oracle
from support.real import SHARED
from support.tiny import BASES, EXPERTS, GEMMA3, SHAPE, STACKS, make_tokenizer, randomise, train
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

import budwood
from budwood.decoder.architecture import Architecture
from budwood.decoder.family import short_name

IDS = [1, *range(7, 400, 6)]
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 128}
QWEN3_TOWER = {"vision_config": QWEN_TOWER | {"num_position_embeddings": 4, "deepstack_visual_indexes": [0]}}
SECTIONS = {
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0, "mrope_section": [4, 6, 6]},
    "head_dim": 32,
}
WRAPPERS = {  # the text model's sizes, and the rest of the config
    "gemma3": (GEMMA3, {"vision_config": TOWER | {"image_size": 32}, "mm_tokens_per_image": 4}),
    "gemma4": (
        BASES["gemma4_text"],
        {
            "vision_config": TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4},
            "audio_config": TOWER | {"subsampling_conv_channels": [4, 4], "output_proj_dims": 16},
        },
    ),
    "gemma4_unified": (BASES["gemma4_unified_text"], {"vision_config": {"mm_embed_dim": 16, "output_proj_dims": 16}}),
    "lfm2_vl": (BASES["lfm2"], {"vision_config": TOWER, "projector_hidden_size": 16}),
    "mistral3": (BASES["ministral3"] | {"model_type": "ministral3"}, {"vision_config": TOWER | {"head_dim": 8}}),
    "qwen2_5_vl": (SECTIONS, {"vision_config": QWEN_TOWER}),
    "qwen3_vl": (SECTIONS, QWEN3_TOWER),
    "qwen3_vl_moe": (SECTIONS | EXPERTS | {"moe_intermediate_size": 40}, QWEN3_TOWER),
    "qwen3_5": (BASES["qwen3_5_text"], QWEN3_TOWER),
    "qwen3_5_moe": (BASES["qwen3_5_moe_text"], QWEN3_TOWER),
}
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wrappers")

    def save(name):
        if not (folder / name).exists():
            text, rest = json.loads(json.dumps(WRAPPERS[name]))
            torch.manual_seed(0)
            config = AutoConfig.for_model(name, text_config=SHAPE | text, **rest)
            randomise(AutoModelForImageTextToText.from_config(config)).save_pretrained(folder / name)
            make_tokenizer().save_pretrained(folder / name)
        return folder / name

    return save


def wrapper(folder):
    return AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager").eval()


def assert_matches(folder, reference):
    with budwood.load(folder, quantize="none") as model:
        assert model.base.is_fast_path
        assert oracle.kl(oracle.logits(reference, IDS), model.logits(IDS)) < 1e-7


@pytest.mark.parametrize("name", WRAPPERS)
def test_an_adapter_trained_through_the_wrapper(saved, tmp_path, name):
    """It has a LoRA on the towers too."""
    trained = train(wrapper(saved(name)), {"target_parameters": STACKS} if "moe" in name else {})
    trained.save_pretrained(tmp_path)
    assert any(short_name(key) is None for key in load_file(tmp_path / "adapter_model.safetensors"))
    assert_matches(tmp_path, trained)


@pytest.mark.parametrize("name", ["qwen3_5", "qwen3_5_moe"])
def test_an_adapter_trained_through_the_text_model_alone(saved, tmp_path, name):
    text_model = AutoModelForCausalLM.from_pretrained(saved(name))
    assert not hasattr(text_model.model, "visual")
    train(text_model, {}).save_pretrained(tmp_path)
    assert_matches(tmp_path, PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(saved(name)), tmp_path))


def republish(source, target, tensors):
    shutil.copytree(source, target)
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, target / "model.safetensors")
    return target


def test_qwen_3_5_with_stacked_experts_and_a_head_that_drafts(saved, tmp_path):
    reference = wrapper(saved("qwen3_5_moe"))
    tensors = reference.state_dict() | {"mtp.fc.weight": torch.ones(2, 2)}
    assert "model.language_model.layers.0.mlp.experts.gate_up_proj" in tensors
    assert_matches(republish(saved("qwen3_5_moe"), tmp_path / "model", tensors), reference)


def test_qwen_3_vl_with_transposed_experts(saved, tmp_path):
    plain = wrapper(saved("qwen3_vl_moe")).state_dict()
    tensors = {name: tensor.mT if ".experts." in name else tensor for name, tensor in plain.items()}
    folder = republish(saved("qwen3_vl_moe"), tmp_path / "model", tensors)
    assert_matches(folder, wrapper(folder))


def test_gemma_4_with_keys_and_values_for_layers_that_share(saved, tmp_path):
    tensors = load_file(saved("gemma4") / "model.safetensors")
    own = [name for name in tensors if re.search(r"language_model\.layers\.1\.self_attn\.[kv]_", name)]
    tensors |= {name.replace("layers.1", "layers.3"): tensors[name] for name in own}
    folder = republish(saved("gemma4"), tmp_path / "model", tensors)
    assert len(own) == 3
    assert_matches(folder, wrapper(folder))


@pytest.mark.parametrize("path", sorted((SHARED / "configs").glob("*.json")), ids=lambda path: path.stem)
def test_a_real_config_needs_the_weights_that_transformers_gives_it(path):
    config = AutoConfig.from_pretrained(path)
    with torch.device("meta"):
        auto = AutoModelForImageTextToText if hasattr(config, "vision_config") else AutoModelForCausalLM
        tensors = auto.from_config(config).state_dict()
    modules = Architecture(config.to_dict(), path.stem).modules
    ours = sum(table.rows * table.width for table in modules.embeddings.values())
    ours += sum((one.inputs + one.biased) * one.outputs for one in modules.projections.values())
    ours += sum(torch.Size(source.shape).numel() for source in modules.vectors.values())
    assert ours == sum(tensor.numel() for name, tensor in tensors.items() if short_name(name))
