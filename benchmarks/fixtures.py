"""What the benchmarks run on. It is made once, in a folder outside the repository."""

import json
import os
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from budwood.checkpoints.locate import locate
from budwood.checkpoints.description import describe
from budwood.decoder.architecture import HEAD, Architecture

WORK = Path(os.environ.get("BUDWOOD_BENCHMARKS") or Path.home() / ".cache" / "budwood-benchmarks")
MODELS = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")}


def adapters(base, count=8, rank=16, dora=False):
    """A folder of adapters a0, a1, ... on every linear layer. They are random, and weak enough to leave text readable."""
    folder = WORK / "adapters" / f"{Path(base).name}-{count}x{rank}{'-dora' * dora}"
    if not (folder / f"a{count - 1}" / "adapter_config.json").exists():
        source = locate(base)
        shapes = dict(Architecture(describe(source).config, str(base)).projections)
        del shapes[HEAD]
        for index in range(count):
            _write_adapter(folder / f"a{index}", source, shapes, rank, dora, np.random.default_rng(index))
    return folder


def _write_adapter(folder, source, shapes, rank, dora, random):
    from budwood.checkpoints.tensors import Tensors

    tensors, stored = {}, Tensors(source)
    for module, shape in shapes.items():
        name = f"base_model.model.model.{module}"
        tensors[f"{name}.lora_A.weight"] = random.normal(0, shape.inputs**-0.5, (rank, shape.inputs))
        tensors[f"{name}.lora_B.weight"] = random.normal(0, 0.04 * rank**-0.5, (shape.outputs, rank))
        if dora:
            weight = stored.read(f"model.{module}.weight").astype(np.float32)
            tensors[f"{name}.lora_magnitude_vector"] = np.linalg.norm(weight, axis=1)
    folder.mkdir(parents=True, exist_ok=True)
    save_file(
        {name: values.astype(np.float32) for name, values in tensors.items()}, folder / "adapter_model.safetensors"
    )
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": source.name,
        "target_modules": sorted({module.rpartition(".")[2] for module in shapes}),
        "r": rank,
        "lora_alpha": 2 * rank,
        "use_dora": dora,
    }
    (folder / "adapter_config.json").write_text(json.dumps(config))
