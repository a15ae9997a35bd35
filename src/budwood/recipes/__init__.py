"""Recipes: a fine-tune's prompt format, rules and reply shape, as a short TOML file."""
