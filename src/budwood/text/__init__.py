"""Text to token ids and back, and the rules on text that the engine follows as constraints."""
