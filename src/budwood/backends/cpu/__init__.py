"""The CPU back end: generated vector kernels, walked by a pool of threads."""
