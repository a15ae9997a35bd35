"""`budwood eval` and `budwood.evaluate`: which checkpoint is best, and is it better than the base?"""

# The generation settings that an evaluation takes. Its answers are always greedy.
SETTINGS = ("max_new_tokens", "stop", "repetition_penalty", "json_schema", "regex", "choice")
