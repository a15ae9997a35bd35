"""Safety checkers, which judge prompts and outputs."""
