"""transformers and PEFT, which our results are held against."""

import numpy as np
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM


def reference(base, adapter=None, vocabulary=None, **options):
    model = AutoModelForCausalLM.from_pretrained(
        base, **{"dtype": torch.float32, "attn_implementation": "eager"} | options
    )
    if vocabulary:
        model.resize_token_embeddings(vocabulary, mean_resizing=False)
    return (PeftModel.from_pretrained(model, adapter) if adapter else model).eval()


def logits(model, ids):
    with torch.no_grad():
        return model(input_ids=torch.tensor([ids])).logits[0].float().numpy()


def generate(model, ids, **settings):
    """Each sequence's new tokens, with no padding."""
    rows = model.generate(input_ids=torch.tensor([ids]), pad_token_id=0, **settings)[:, len(ids) :].tolist()
    ends = np.atleast_1d(settings.get("eos_token_id", model.generation_config.eos_token_id))
    return [row[: next((place + 1 for place, token in enumerate(row) if token in ends), None)] for row in rows]


def kl(expected, actual):
    """Mean KL divergence of the second logits from the first."""
    p, q = (torch.tensor(np.asarray(values), dtype=torch.float64).log_softmax(-1) for values in (expected, actual))
    return float((p.exp() * (p - q)).sum(-1).mean())
