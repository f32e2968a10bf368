"""Let theano.scan run on OpenCL. Python imports this at start-up, inside scripts/in-env only.

scan compares `GpuArray.gpudata` to learn whether two arrays are the same memory, and pygpu offers that attribute on
CUDA alone. On OpenCL the buffer and the offset into it answer the same question.
"""

import os
import sys
from importlib.machinery import PathFinder


def give_opencl_arrays_gpudata(array_type):
    import ctypes
    import gc

    cuda_pointer = array_type.gpudata

    def gpudata(array):
        return (array.base_data, array.offset) if array.context.kind == b"opencl" else cuda_pointer.__get__(array)

    # A C type refuses setattr, so write to the dict behind its read-only proxy.
    gc.get_referents(array_type.__dict__)[0]["gpudata"] = property(gpudata)
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(array_type))


class AfterPygpuImport:
    @staticmethod
    def find_spec(name, path=None, target=None):
        spec = PathFinder.find_spec(name, path) if name == "pygpu" else None
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module):
                execute(module)
                give_opencl_arrays_gpudata(module.gpuarray.GpuArray)

            spec.loader.exec_module = execute_and_patch
        return spec


# Not on CUDA, where each step reads the attribute.
if not os.environ.get("THEANO_FLAGS", "").rpartition("device=")[2].startswith("cuda"):
    sys.meta_path.insert(0, AfterPygpuImport)
