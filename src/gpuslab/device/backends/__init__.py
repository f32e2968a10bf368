"""The operations of each kind of device: the CPU, OpenCL and CUDA."""
