"""Differentiable stereo operators: kernels on NVIDIA GPUs, plain PyTorch elsewhere."""
