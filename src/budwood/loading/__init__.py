"""From a name and options to a running model."""
