"""A chat reply: the formats in which models think and call tools, and how to read and enforce those."""
