"""What the benchmarks run on. It is made once, in a folder outside the repository."""

import os
from pathlib import Path

import numpy as np

from benchmarks import random_weights

WORK = Path(os.environ.get("BUDWOOD_BENCHMARKS") or Path.home() / ".cache" / "budwood-benchmarks")
MODELS = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")}
MODELS["3B"] = "HuggingFaceTB/SmolLM3-3B"
MODELS["granite"] = "ibm-granite/granite-3.1-1b-a400m-instruct"
STANDARD_SIZES = ["1.7B", "3B", "granite"]
DRAFTS = {MODELS["1.7B"]: MODELS["135M"], MODELS["360M"]: MODELS["135M"]}
LLAMA_8B = {
    "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32,
    "num_key_value_heads": 8, "vocab_size": 128256, "max_position_embeddings": 8192,
}  # fmt: skip
UPDATE_SIZE = 0.04  # of B(A(x)) beside x: small enough to leave text readable


def adapters(base, count=8, rank=16, dora=False):
    """A folder of random adapters a0, a1, ... on every linear layer and every expert."""
    kind = "-dora" if dora else ""
    folder = WORK / "adapters" / f"{Path(base).name}-{count}x{rank}{kind}"
    if not (folder / f"a{count - 1}" / "adapter_config.json").exists():
        model = _with_lora(base, rank, dora)
        for number in range(count):
            _randomise_lora(model, rank, np.random.default_rng(number))
            model.save_pretrained(folder / f"a{number}", save_embedding_layers=False)
    return folder


def _with_lora(base, rank, dora):
    import torch
    from peft import LoraConfig, get_peft_model
    from transformers import AutoModelForCausalLM

    if dora:  # its magnitudes start as the norms of the real weights
        model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    else:
        model = random_weights.without_weights(base)
    linears = [name for name, module in model.base_model.named_modules() if isinstance(module, torch.nn.Linear)]
    experts = [name for name, parameter in model.named_parameters() if parameter.ndim == 3]
    config = LoraConfig(
        task_type="CAUSAL_LM",
        target_modules=sorted({name.rpartition(".")[2] for name in linears}),
        target_parameters=sorted({f"experts.{name.rpartition('.')[2]}" for name in experts}) or None,
        r=rank,
        lora_alpha=2 * rank,
        use_dora=dora,
    )
    return get_peft_model(model, config)


def _randomise_lora(model, rank, random):
    import torch

    for name, module in model.named_modules():
        if name.endswith(("lora_A.default", "lora_B.default")):
            deviation = module.in_features**-0.5 if "lora_A" in name else UPDATE_SIZE * rank**-0.5
            values = deviation * random.standard_normal(module.weight.shape, np.float32)
            module.weight = torch.nn.Parameter(torch.from_numpy(values))


def random_llama(name="llama-8b-shape", sizes=LLAMA_8B):
    """Llama-3-8B's sizes take 16 GB of files."""
    return random_weights.checkpoint(WORK / name, {"model_type": "llama", **sizes})
