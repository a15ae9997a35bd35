"""What a checkpoint's files say that it is for."""

from enum import Enum

from budwood.checkpoints.locate import MODULES_FILE, Source

SCORE = "score"  # the module that takes the place of the output head in transformers' classifiers


class Kind(Enum):
    """Each value is the name of `Model`'s method."""

    WRITER = "generate"
    CLASSIFIER = "classify"
    EMBEDDER = "embed"


PEFT_TASKS = {"CAUSAL_LM": Kind.WRITER, "SEQ_CLS": Kind.CLASSIFIER, "FEATURE_EXTRACTION": Kind.EMBEDDER}


def stated_kind(source: Source) -> Kind | None:
    """None where nothing says, as with a bare `LlamaModel`, or an adapter with no `task_type`."""
    if source.is_adapter:
        config = source.read_json("adapter_config.json")
        saved = config.get("modules_to_save")
        kind = Kind.CLASSIFIER if isinstance(saved, list) and SCORE in saved else None
        kind = kind or PEFT_TASKS.get(str(config.get("task_type")))
    else:
        classes = str(source.read_json("config.json").get("architectures"))
        kind = Kind.CLASSIFIER if "ForSequenceClassification" in classes else None
    if kind is not Kind.CLASSIFIER and (source.folder / MODULES_FILE).is_file():
        return Kind.EMBEDDER
    return kind
