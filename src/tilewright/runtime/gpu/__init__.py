"""Runs programs on CUDA and OpenCL devices. Only the two drivers know which."""
