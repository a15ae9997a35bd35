"""What two names say about whether they are one model's.

A Hub id is exact, apart from its owner and its packaging. A folder can be called anything, so its name counts against
another only where it plainly spells a different model.
"""

import re
from typing import NamedTuple

_SNAPSHOT = re.compile(r".*models--(?:(?P<owner>[^/]+?)--)?(?P<model>[^/]+)/snapshots/[^/]+(?P<subfolder>.*)")
_HUB_ID = re.compile(r"(?P<owner>\w[\w.-]*)/(?P<model>\w[\w.-]*)(?P<subfolder>)(?:@\S+)?")
_OWNERLESS_HUB_ID = re.compile(r"(?:distil)?gpt2(?:-(?:medium|large|xl))?")
# With one of these in the owner's place, `a/b` is a path on the machine that trained the adapter.
_USUAL_FOLDER = re.compile(
    r"(?:\w*[_-])?(?:model|base|output|out|checkpoint|ckpt|weight|pretrained|run|save|saved|result|export|merged"
    r"|llm|data|cache|download|artifact|tmp|local|hf|hub|huggingface)s?(?:[_-](?:dir|hub|cache|zoo))?"
)
# Words for how the weights are stored, or for who made them.
_PACKAGING = re.compile(
    r"(?<![a-z0-9])(?:hf|meta|unsloth|bnb|bitsandbytes|gptq|awq|gemm|marlin|hqq|eetq|autoround|quanti[sz]ed|quant"
    r"|dynamic|sharded|safetensors|pytorch|transformers|\d+[-_]?bits?|(?:int|nf|fp|bf|b?float|f|mxfp|nvfp)\d+"
    r"|w\d+(?:a\d+)?(?:g\d+)?|q\d|g(?:s|r)?(?:32|64|128)|(?:32|64|128)g|actorder(?:_true|_false)?)(?![a-z0-9])"
)
_WORD = re.compile(r"(?:\d+x)?\d+(?:\.\d+)?[bm](?![a-z])|\d+(?:\.\d+)*|[a-z]{2,}|[a-uw-z]")  # `v` only marks a version
_SIZE = re.compile(r"\d.*[bm]|mini|small|medium|large|xl")
SYNONYMS = {"it": "instruct", "inst": "instruct", "instruction": "instruct"}
VARIANTS = frozenset({"instruct", "chat", "code", "coder", "math", "guard", "distill", "thinking", "sft", "dpo"})


class ModelName(NamedTuple):
    words: frozenset[str]  # those that can tell one model from another
    owner: frozenset[str]  # its words
    is_hub_id: bool

    @property
    def versions(self) -> frozenset[str]:
        return frozenset(word for word in self.words if word[-1].isdigit())

    @property
    def sizes(self) -> frozenset[str]:
        return frozenset(filter(_SIZE.fullmatch, self.words))


def _words(text: str) -> frozenset[str]:
    text = text.replace("___", ".")  # as ModelScope spells a dot
    if "-" in text:
        text = re.sub(r"(?<=\d)_(?=\d)", ".", text)  # Llama-3_1-8B
    return frozenset(SYNONYMS.get(word, word) for word in _WORD.findall(_PACKAGING.sub(" ", text)))


def read_name(text: str, is_folder: bool = False) -> ModelName:
    """`is_folder` says that it is one here, whatever it looks like."""
    text = text[-1000:].lower().replace("\\", "/").rstrip("/")
    match = _SNAPSHOT.fullmatch(text)
    if not match and not is_folder:
        if _OWNERLESS_HUB_ID.fullmatch(text):
            return ModelName(_words(text), frozenset(), is_hub_id=True)
        match = _HUB_ID.fullmatch(text)
        if match and _USUAL_FOLDER.fullmatch(match["owner"]):
            match = None
    if not match:
        return ModelName(_words(text.rpartition("/")[2]), frozenset(), is_hub_id=False)
    owner = frozenset(filter(str.isalpha, _words(match["owner"] or ""))) - VARIANTS
    return ModelName(_words(match["model"] + match["subfolder"]), owner, is_hub_id=True)


def are_one_model(first: ModelName, second: ModelName) -> bool | None:
    """None where the names cannot tell."""
    differing = (first.words ^ second.words) - first.owner - second.owner  # as in meta-llama_Llama-3-8B
    if first.is_hub_id and second.is_hub_id:
        return not differing
    if not any(map(str.isalpha, first.words & second.words)) or not (first.sizes and first.sizes == second.sizes):
        return None  # such as `base`, `model` or `checkpoint-500`
    if not differing:
        return True
    if _spells_another(first, second, differing) or _spells_another(second, first, differing):
        return False
    return None


def _spells_another(name: ModelName, other: ModelName, differing: frozenset[str]) -> bool:
    """Whether `name` has a word whose lack in `other` is no mere abbreviation. They share a family and a size."""
    only_here, only_there = differing & name.words, differing & other.words
    if only_here & name.versions and only_there & other.versions:  # Llama-3-8B and Llama-3.1-8B
        return differing <= name.versions | other.versions | VARIANTS
    if not name.versions <= other.versions and not other.is_hub_id:  # `other` is short, as llama-8b is
        return False
    if only_here & VARIANTS and only_there & VARIANTS:
        return differing & VARIANTS != {"chat", "instruct"}  # people use either word for the other
    return bool(only_here & VARIANTS) or (name.is_hub_id and not only_there)
