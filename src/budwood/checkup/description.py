"""What every report begins with."""

from budwood.api import Finetune, Input, Model
from budwood.checkpoints.tensors import Tensors
from budwood.checkup.report import Memory, Report, ShownPrompt, Token

PROBES = ("Name one primary colour.", "Say hello in French.", "What is two plus three?")


def probe(finetune: Finetune, text: str) -> Input:
    required = finetune.recipe.required_fields
    return dict.fromkeys(required, text) if required else finetune.as_input(text, [])


def describe(model: Model, *, prompt: str, token_ids: list[int], answer: str) -> Report:
    main = model.adapters.main
    base = model.base
    return Report(
        model=main.name,
        base=base.finetune.name,
        path="fast" if base.is_fast_path else "transformers",
        quantize=model.quantize,
        tensors={one.name: len(Tensors(one.source).stored_names) for one in (base.finetune, main)},
        memory=Memory(
            weights=dict(base.sizes),
            adapter=main.adapter.nbytes,
            kv_per_token=base.kv_bytes_per_token,
            context=model.context,
        ),
        prompt=ShownPrompt(prompt, [Token(token, main.codec.token_text(token)) for token in token_ids], answer),
    )
