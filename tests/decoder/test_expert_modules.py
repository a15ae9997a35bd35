"""Adapters on experts, as other releases of transformers and PEFT save them."""

import bitsandbytes.functional as bnb
import numpy as np
import pytest
import safetensors.torch
import torch
from peft import LoraConfig, get_peft_model
from safetensors.numpy import load_file, save_file
from support import oracle
from support.edits import edit_json, edit_tensors
from support.tiny import train
from torch import nn

import budwood

IDS = [1, *range(7, 400, 6)]
NAMES = {"qwen3_moe": ("gate_proj", "up_proj", "down_proj"), "mixtral": ("w1", "w3", "w2")}
KINDS = {
    "plain": {},
    "dora": {"use_dora": True},
    "biases": {"lora_bias": True},
    "uneven": {"rank_pattern": {r"experts\.1\..*": 9}, "exclude_modules": r".*experts\.[02]\.(up_proj|w3|w2)"},
}
pytestmark = pytest.mark.filterwarnings("ignore")


class ExpertModules(nn.ModuleList):
    """A stack of experts as a linear module for each, which is how transformers 4 had them."""

    def __init__(self, stacked, names):
        super().__init__()
        for gate_and_up, down in zip(stacked.gate_up_proj.data, stacked.down_proj.data, strict=True):
            self.append(nn.ModuleDict())
            for name, weight in zip(names, (*gate_and_up.chunk(2), down), strict=True):
                self[-1][name] = nn.Linear(*reversed(weight.shape), bias=False)
                self[-1][name].weight.data = weight

    def forward(self, x, choices, weights):
        results = torch.stack(
            [down(nn.functional.silu(gate(x)) * up(x)) for gate, up, down in map(nn.ModuleDict.values, self)], 1
        )
        return (results[torch.arange(len(x))[:, None], choices] * weights[..., None]).sum(1)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("family", NAMES)
def test_a_module_for_each_expert(tiny, tmp_path, family, kind):
    model = oracle.reference(tiny.base(family))
    for layer in model.model.layers:
        if hasattr(layer.mlp, "experts"):
            layer.mlp.experts = ExpertModules(layer.mlp.experts, NAMES[family])
    model.config.model_type = "llama"  # so that PEFT does not look for stacks
    trained = train(model, {"target_modules": ["q_proj", *NAMES[family]]} | KINDS[kind])
    trained.save_pretrained(tmp_path)
    if family == "mixtral":
        path = tmp_path / "adapter_model.safetensors"
        save_file({key.replace(".mlp.", ".block_sparse_moe."): value for key, value in load_file(path).items()}, path)
    with budwood.load(tmp_path, quantize="none") as ours:
        assert oracle.kl(oracle.logits(trained, IDS), ours.logits(IDS)) < 1e-7
        assert oracle.kl(ours.logits(IDS, "base"), ours.logits(IDS)) > 1e-3


def test_an_expert_whose_lora_is_missing_is_refused(tiny, tmp_path):
    model = oracle.reference(tiny.base("qwen3_moe"))
    model.model.layers[1].mlp.experts = ExpertModules(model.model.layers[1].mlp.experts, NAMES["qwen3_moe"])
    model.config.model_type = "llama"
    get_peft_model(model, LoraConfig(target_modules=["up_proj"])).save_pretrained(tmp_path)
    edit_tensors(
        tmp_path / "adapter_model.safetensors", lambda held: [held.pop(key) for key in list(held) if "experts.3" in key]
    )
    with pytest.raises(budwood.LoadError, match=r"targets layers\.1\.mlp\.experts\.3\.up_proj"):
        budwood.load(tmp_path)


@pytest.mark.parametrize("family", ["granitemoe", "mixtral"])
def test_stacks_with_their_sides_swapped(tiny, tmp_path, family):
    """PEFT before 0.19 took every stack for a transposed one. Granite's first is square, so only the release tells."""
    model = oracle.reference(tiny.base(family))
    for module in model.modules():
        if hasattr(module, "gate_up_proj"):
            module.is_transposed = True
    trained = train(model, {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]})
    trained.save_pretrained(tmp_path)
    edit_json(tmp_path / "adapter_config.json", peft_version="0.18.1")
    merged = trained.merge_and_unload()
    for module in merged.modules():
        if hasattr(module, "gate_up_proj"):
            module.is_transposed = False
    with budwood.load(tmp_path, quantize="none") as ours:
        assert oracle.kl(oracle.logits(merged, IDS), ours.logits(IDS)) < 1e-7


def test_a_targeted_stack_with_no_lora_is_refused(tiny, tmp_path):
    folder = tiny.copy(tiny.adapter("plain", "granitemoe"), tmp_path / "adapter")
    edit_json(folder / "adapter_config.json", target_parameters=["experts.down_proj"])
    with pytest.raises(budwood.LoadError, match=r"targets layers\.0\.block_sparse_moe\.experts .* no lora_A"):
        budwood.load(folder)


class JointModules(nn.Module):
    """gpt-oss's experts as Unsloth has them. Its own code needs a GPU."""

    def __init__(self, stacked):
        super().__init__()
        self.gate = stacked._apply_gate
        for name in ("gate_up_proj", "down_proj"):
            modules = nn.ModuleList(nn.Linear(*weight.shape) for weight in getattr(stacked, name))
            for module, weight, bias in zip(
                modules, getattr(stacked, name), getattr(stacked, f"{name}_bias"), strict=True
            ):
                module.weight.data, module.bias.data = weight.data.T.contiguous(), bias.data.clone()
            setattr(self, f"{name}s", modules)

    def forward(self, x, choices, weights):
        pairs = zip(self.gate_up_projs, self.down_projs, strict=True)
        results = torch.stack([down(self.gate(gate_up(x))) for gate_up, down in pairs], 1)
        return (results[torch.arange(len(x))[:, None], choices] * weights[..., None]).sum(1)


def test_unsloths_gpt_oss_in_4_bits(tiny, tmp_path):
    folder = tiny.copy(tiny.base("gpt_oss", intermediate_size=64), tmp_path / "base")
    model = oracle.reference(folder)
    for layer in model.model.layers:
        layer.mlp.experts = JointModules(layer.mlp.experts)
    tensors = {name.replace("router.", "router.linear."): value for name, value in model.state_dict().items()}
    for name, weight in model.named_parameters():
        if "projs" in name and name.endswith("weight"):
            tensors[name], state = bnb.quantize_4bit(weight.data, quant_type="nf4")
            tensors |= {f"{name}.{key}": value.clone() for key, value in state.as_dict(packed=True).items()}
            weight.data = bnb.dequantize_4bit(tensors[name], state)
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    trained = train(model, {"target_modules": r".*(q_proj|projs\.[0-3])", "use_dora": True})
    trained.save_pretrained(tmp_path / "adapter")
    expected = oracle.logits(trained, IDS)
    with budwood.load(tmp_path / "adapter", quantize="none") as exact, budwood.load(tmp_path / "adapter") as small:
        assert oracle.kl(expected, exact.logits(IDS)) < 1e-7
        assert small.quantize == "nf4"
        assert np.median([oracle.kl(*rows) for rows in zip(expected, small.logits(IDS), strict=True)]) < 0.01


def test_granites_stacks_under_their_earlier_names(tiny, tmp_path):
    base, adapter = tiny.base("granitemoe"), tiny.adapter("experts", "granitemoe")
    path = tiny.copy(adapter, tmp_path / "adapter") / "adapter_model.safetensors"

    def earlier(key):
        return key.replace("experts.base_layer", "input_linear").replace("experts.lora", "output_linear.lora")

    save_file({earlier(key): value for key, value in load_file(path).items()}, path)
    edit_json(path.with_name("adapter_config.json"), target_parameters=["input_linear.weight", "output_linear.weight"])
    with budwood.load(path.parent, quantize="none") as ours:
        assert oracle.kl(oracle.logits(oracle.reference(base, adapter), IDS), ours.logits(IDS)) < 1e-7
