"""NVIDIA GPUs, through Triton and PyTorch. With TRITON_INTERPRET=1 the same kernels run on the CPU, slowly."""
