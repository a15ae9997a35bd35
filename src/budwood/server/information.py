"""What a server says about itself: enough to tell whether two servers are the same."""

from budwood import __version__
from budwood.api import Finetune, Kind, Model
from budwood.server.call import Json
from budwood.settings import MAX_SEQUENCES, MAX_STRINGS

FINGERPRINT_DIGITS = 12
PIPELINE_TAGS = {
    Kind.WRITER: "text-generation",
    Kind.CLASSIFIER: "text-classification",
    Kind.EMBEDDER: "feature-extraction",
}


def system_fingerprint(model: Model, finetune: Finetune) -> str:
    return f"fp_{model.fingerprint(finetune)[:FINGERPRINT_DIGITS]}"


def identities(model: Model) -> dict[str, Json]:
    """Of the base and the adapters that are in memory, by name."""
    return {
        name: {
            "task": PIPELINE_TAGS[loaded.finetune.kind],
            "commit": loaded.finetune.source.commit,
            "digest": loaded.finetune.adapter.digest or model.base.digest,
            "system_fingerprint": system_fingerprint(model, loaded.finetune),
            "reload_error": loaded.failure,  # if there is one, earlier weights are serving
        }
        for name, loaded in model.adapters.in_memory().items()
    }


def model_entries(model: Model, names: list[str], started: int) -> list[Json]:
    """OpenAI's, with vLLM's fields."""
    known = identities(model)
    base = model.base.finetune.name
    return [
        {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "budwood",
            "root": name,
            "parent": None if name == base else base,
            "loaded": name in known,
            **known.get(name, {"digest": None}),
        }
        for name in names
    ]


def info(model: Model, max_queue: int) -> Json:
    """TGI's, and more."""
    main = model.adapters.main
    base = model.base.finetune
    return {
        "model_id": model.name,
        "model_sha": main.source.commit,
        "model_pipeline_tag": PIPELINE_TAGS[main.kind],
        "base_model_id": base.name,
        "base_model_sha": base.source.commit,
        "base_model_digest": model.base.digest,
        "adapters": {name: identity for name, identity in identities(model).items() if name != base.name},
        "system_fingerprint": system_fingerprint(model, main),
        "quantize": model.quantize,
        "device": model.base.device,
        "max_concurrent_requests": max_queue,
        "max_best_of": 1,
        "max_stop_sequences": MAX_STRINGS,
        "max_input_tokens": model.context - 1,
        "max_total_tokens": model.context,
        "max_client_batch_size": MAX_SEQUENCES,
        "validation_workers": 1,
        "router": "budwood",
        "version": __version__,
        "sha": None,
        "docker_label": None,
    }
