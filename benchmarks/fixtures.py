"""What the benchmarks run on. It is made once, in a folder outside the repository."""

import json
import os
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from budwood.checkpoints.description import describe
from budwood.checkpoints.locate import locate
from budwood.checkpoints.tensors import Tensors
from budwood.decoder.architecture import HEAD, Architecture

WORK = Path(os.environ.get("BUDWOOD_BENCHMARKS") or Path.home() / ".cache" / "budwood-benchmarks")
MODELS = {size: f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")}


def adapters(base, count=8, rank=16, dora=False):
    """A folder of adapters a0, a1, ... on every linear layer. They are random, but leave text readable."""
    folder = WORK / "adapters" / f"{Path(base).name}-{count}x{rank}{'-dora' * dora}"
    if not (folder / f"a{count - 1}" / "adapter_config.json").exists():
        source = locate(base)
        shapes = dict(Architecture(describe(source).config, str(base)).projections)
        del shapes[HEAD]
        for index in range(count):
            _write_adapter(folder / f"a{index}", source, shapes, rank, dora, np.random.default_rng(index))
    return folder


def _write_adapter(folder, source, shapes, rank, dora, random):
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


def llama_8b_shape():
    """Llama-3-8B's sizes with random weights, in 16 GB of files. It borrows SmolLM2's tokenizer."""
    folder, small = WORK / "llama-8b-shape", locate(MODELS["135M"])
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "num_attention_heads": 32}
    sizes |= {"num_key_value_heads": 8, "head_dim": 128, "vocab_size": 128256, "tie_word_embeddings": False}
    if not (index := folder / "model.safetensors.index.json").exists():
        folder.mkdir(parents=True, exist_ok=True)
        for file in small.folder.glob("tokenizer*"):
            (folder / file.name).write_bytes(file.read_bytes())
        (folder / "config.json").write_text(json.dumps(small.read_json("config.json") | sizes))
        shapes = Architecture(describe(locate(folder)).config, folder.name)
        noise = np.random.default_rng(0).normal(0, 0.02, 2**22 + 1).astype("bfloat16")
        wanted = {name: (p.outputs, p.inputs) for name, p in shapes.projections.items()}
        wanted |= {"embed_tokens": wanted[HEAD]} | {name: (width,) for name, width in shapes.norms.items()}
        for name, shape in wanted.items():
            save_file({f"{name}.weight": np.resize(noise, shape)}, folder / f"{name}.safetensors")
        index.write_text(json.dumps({"weight_map": {f"{name}.weight": f"{name}.safetensors" for name in wanted}}))
    return folder
