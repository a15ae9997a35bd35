"""A readout is what a fine-tune has in place of the output head. This finds which one a checkpoint has, if any."""

from dataclasses import replace

from budwood.checkpoints.kinds import Kind, stated_kind
from budwood.checkpoints.locate import Source
from budwood.errors import LoadError
from budwood.finetunes.classifier import Classifier, read_classifier
from budwood.finetunes.embedder import Embedder, read_embedder
from budwood.recipes.recipe import Recipe
from budwood.text.language import Language

Readout = Classifier | Embedder

DECLARE_POOLING = 'Say how it pools in its budwood.toml, such as `pooling = "lasttoken"`.'


def kind_of(source: Source, recipe: Recipe, of_base: Readout | None = None) -> Kind:
    """`of_base` is for an adapter."""
    kind = stated_kind(source)
    if recipe.pooling and kind is not Kind.CLASSIFIER:
        return Kind.EMBEDDER
    return kind or (Kind.EMBEDDER if isinstance(of_base, Embedder) else Kind.WRITER)


def read_readout(
    source: Source, recipe: Recipe, language: Language, *, hidden: int, of_base: Readout | None = None
) -> Readout | None:
    kind = kind_of(source, recipe, of_base)
    _check_recipe(source, recipe, kind)
    if kind is Kind.WRITER:
        return None
    if kind is Kind.CLASSIFIER:
        has_own_tokenizer = source.is_adapter and (source.folder / "tokenizer_config.json").is_file()
        pad_id = language.codec.named_id("pad_token") if has_own_tokenizer else None
        return read_classifier(source, recipe, language.description.config, hidden=hidden, pad_id=pad_id)

    embedder = read_embedder(source, hidden)
    if embedder and recipe.pooling and embedder.modes != (recipe.pooling,):
        raise LoadError(f"{source.name} pools by {', '.join(embedder.modes)}, but its recipe says {recipe.pooling}.")
    if not embedder and recipe.pooling:
        embedder = Embedder((recipe.pooling,), dimensions=hidden)
    embedder = embedder or (of_base if isinstance(of_base, Embedder) else None)
    if not embedder:
        raise LoadError(f"{source.name} gives embeddings, but declares no pooling. {DECLARE_POOLING}")
    return embedder if recipe.normalize is None else replace(embedder, normalizes=recipe.normalize)


def _check_recipe(source: Source, recipe: Recipe, kind: Kind) -> None:
    keys_of = {Kind.CLASSIFIER: ("labels", "problem_type"), Kind.EMBEDDER: ("pooling", "normalize")}
    for other, keys in keys_of.items():
        for key in keys:
            if other is not kind and getattr(recipe, key) not in (None, ()):
                raise LoadError(f"The recipe sets {key}, but {source.name} does not {other.value}.")
