"""The step loop and what it runs on. It knows token ids, and no text."""
