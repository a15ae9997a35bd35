"""The one reader of data files, for `batch`, `check` and `eval`: from a file to each row's prompt and reference."""
