"""The CUDA back end, which calls the driver beside libgpuarray."""
