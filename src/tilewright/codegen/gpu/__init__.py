"""The loop IR as CUDA C++ or OpenCL C."""
