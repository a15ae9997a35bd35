"""A loaded base, and the fine-tunes that attach to it by name."""
