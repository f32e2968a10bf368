"""Logs of failures, put together from the format strings in each project's source."""

# ruff: noqa: E501  (other programs' messages are kept whole)

MiB, GiB = 2**20, 2**30
NO_MEMORY = "pygpu.gpuarray.GpuArrayException: b'cuMemAlloc: CUDA_ERROR_OUT_OF_MEMORY: out of memory'"


def raised(function, error):
    return f'Traceback (most recent call last):\n  File "train.py", line 9, in {function}\n    step()\n{error}\n'


def old(requested, free, total, reason="out of memory"):
    return (
        f"Error allocating {requested} bytes of device memory ({reason}). "
        f"Driver report {free} bytes free and {total} bytes total\n"
    )


def node(op, types, shapes, values="[]"):
    return f"Apply node that caused the error: {op}\nInputs types: {types}\nInputs shapes: {shapes}\nInputs values: {values}\n"


def torch(requested, used, free, reserved):
    return (
        f"RuntimeError: CUDA out of memory. Tried to allocate {requested} (GPU 0; 16.00 GiB total capacity; {used} "
        f"already allocated; {free} free; {reserved} reserved in total by PyTorch) If reserved memory is >> allocated "
        "memory try setting max_split_size_mb to avoid fragmentation."
    )


def new_torch(own, used, cached):
    return (
        "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 40.00 "
        f"GiB of which 1.00 GiB is free. Including non-PyTorch memory, this process has {own} GiB memory in use. Of "
        f"the allocated memory {used} GiB is allocated by PyTorch, and {cached} GiB is reserved by PyTorch but unallocated."
    )


def tensorflow(in_use):
    return (
        "W bfc_allocator.cc:462] Allocator (GPU_0_bfc) ran out of memory trying to allocate 1.00GiB (rounded to "
        f"1073741824)requested by op Conv2D\nStats:\nLimit:      {8 * GiB}\nInUse:      {in_use}\nMaxInUse:   {in_use}\n"
    )


GPU_MATRIX = "GpuArrayType<None>(float32, matrix)"
ALLOC = raised("main", NO_MEMORY) + node(
    "GpuAlloc<None>{memset_0=True}(GpuArrayConstant{[[0.]]}, Shape_i{0}.0, Shape_i{1}.0)",
    "[GpuArrayType<None>(float64, (True, True)), TensorType(int64, scalar), TensorType(int64, scalar)]",
    "[(1, 1), (), ()]",
    "[gpuarray.array([[0.]]), array(700000), array(512)]",
)
NOT_STARTED = "ERROR (theano.gpuarray): Could not initialize pygpu, support disabled\n"
KALDI = "ERROR (nnet3-train:Add():cu-matrix.cc:9) cudaError_t 2 : \"out of memory\" returned from 'cudaMalloc()'\n"
ACTIVE = "LOG (nnet3-train:Pick():cu-device.cc:9) The active GPU is [0]: Tesla K20 free:{}M, used:{}M, total:5000M,\n"
STARTED = "I tensorflow/gpu_device.cc:9] Found device 0 with properties:\ntotalMemory: {}GiB freeMemory: {}GiB\n"
REFUSED = raised("main", "RuntimeError: GpuKernel_init error 3: nvrtcCompileProgram: NVRTC_ERROR_INVALID_OPTION")
NO_HANDLE = "RuntimeError: ('Error creating cudnn handle. This can be a sign of a too old driver.', {})"
NO_CONTEXT = "pygpu.gpuarray.GpuArrayException: b'cuEventCreate: CUDA_ERROR_INVALID_CONTEXT: invalid device context'"
# The log, its kind, and figures that it must give.
CASES = {
    "old upload": (
        old(9 * GiB, 3 * GiB, 4 * GiB),
        "dataset-too-large",
        {"requested_bytes": 9 * GiB, "free_bytes": 3 * GiB},
    ),
    "upload": (raised("gpuarray_shared_constructor", NO_MEMORY), "dataset-too-large", {"backend": "theano-gpuarray"}),
    "OpenCL upload": (
        raised("gpuarray_shared_constructor", "pygpu.gpuarray.GpuArrayException: clCreateBuffer: Invalid buffer size"),
        "dataset-too-large",
        {},
    ),
    "host variable": (
        raised("main", NO_MEMORY) + node("GpuFromHost<None>(x)", "[TensorType(float32, matrix)]", "[(90000, 90000)]"),
        "dataset-too-large",
        {"requested_bytes": 4 * 90000**2},
    ),
    "alloc": (
        ALLOC,
        "workspace-too-large",
        {"op": "GpuAlloc", "dtype": "float64", "requested_bytes": 8 * 700000 * 512},
    ),
    "dot": (
        raised("main", NO_MEMORY)
        + node("GpuDot22(a, b)", f"[{GPU_MATRIX}, {GPU_MATRIX}]", "[(50000L, 3L), (3L, 9000L)]"),
        "workspace-too-large",
        {"shapes": ((50000, 3), (3, 9000)), "requested_bytes": 4 * 50000 * 9000, "alternative": "device-busy"},
    ),
    "old op": (
        old(GiB, MiB, 4 * GiB)
        + raised("main", "MemoryError: Error allocating 1073741824 bytes of device memory (out of memory).")
        + node("GpuElemwise{tanh}(a)", "[CudaNdarrayType(float32, matrix)]", "[(16384, 16384)]"),
        "workspace-too-large",
        {"op": "GpuElemwise", "total_bytes": 4 * GiB, "backend": "theano-old"},
    ),
    "op on the host": (
        raised("main", "MemoryError: ") + node("Dot22(a, b)", "[TensorType(float64, matrix)]", "[(9, 9), (9, 9)]"),
        "host-memory",
        {"op": "Dot22"},
    ),
    "download": (
        raised("main", "MemoryError: ") + node("HostFromGpu(gpuarray)(a)", f"[{GPU_MATRIX}]", "[(9, 9)]"),
        "host-memory",
        {},
    ),
    "old fragments": (old(300 * MiB, GiB, 4 * GiB), "fragmented", {}),
    "no context": (old(4096, 0, 0), "context-lost", {}),
    "launch failure": (old(4096, GiB, 4 * GiB, "unspecified launch failure"), "context-lost", {"repeats": False}),
    "watchdog": ("GpuArrayException: b'cuEventRecord: CUDA_ERROR_LAUNCH_TIMEOUT'", "context-lost", {}),
    "assertion": ("RuntimeError: CUDA error: device-side assert triggered", "context-lost", {"repeats": True}),
    "full at the start": (
        NOT_STARTED + raised("init_dev", "GpuArrayException: b'cuDevicePrimaryCtxRetain: CUDA_ERROR_OUT_OF_MEMORY'"),
        "device-busy",
        {},
    ),
    "exclusive": (
        "WARNING: CUDA is installed, but device gpu is not available (error: all CUDA-capable devices are busy or unavailable)",
        "device-busy",
        {},
    ),
    "no library": (NOT_STARTED + raised("init_dev", 'GpuArrayException: Could not load "libnvrtc.so"'), "setup", {}),
    "preallocate": (
        "RuntimeError: Trying to preallocate 9000 MB of GPU memory while only 3000 MB are available.",
        "setup",
        {},
    ),
    "CNMeM": ("initCnmem: cnmemInit call failed! Reason=CNMEM_STATUS_OUT_OF_MEMORY. numdev=1", "setup", {}),
    "refused architecture": (REFUSED, "setup", {"repeats": False}),
    "cuDNN handle": (
        NOT_STARTED + raised("_make_handle", NO_HANDLE.format(4)),
        "setup",
        {"alternative": "device-busy"},
    ),
    "no room for cuDNN": (NOT_STARTED + raised("_make_handle", NO_HANDLE.format(2)), "device-busy", {}),
    "second thread": (raised("run", NO_CONTEXT), "setup", {"repeats": True}),
    "a thread after the failure": (ALLOC + NO_CONTEXT, "workspace-too-large", {"repeats": False}),
    "fork": (old(4096, 0, 0, "initialization error"), "setup", {}),
    "Kaldi, shared": (ACTIVE.format(900, 4100) + KALDI, "device-busy", {"other_bytes": 4100 * MiB, "backend": "kaldi"}),
    "Kaldi, alone": (ACTIVE.format(4900, 100) + KALDI, "workspace-too-large", {"alternative": None}),
    "PyTorch": (
        torch("2.00 GiB", "14.00 GiB", "900.00 MiB", "14.25 GiB"),
        "workspace-too-large",
        {"cached_bytes": GiB // 4},
    ),
    "PyTorch, shared": (
        torch("2.00 GiB", "2.00 GiB", "1.00 GiB", "2.00 GiB"),
        "device-busy",
        {"other_bytes": 13 * GiB},
    ),
    "PyTorch, cached": (torch("2.00 GiB", "9.00 GiB", "1.00 GiB", "14.00 GiB"), "fragmented", {}),
    "PyTorch, capped": (
        torch("2.00 GiB", "4.00 GiB", "6.00 GiB", "4.50 GiB allowed; 4.10 GiB"),
        "workspace-too-large",
        {},
    ),
    "new PyTorch": (new_torch(39, 38, 0.25), "workspace-too-large", {"free_bytes": GiB, "total_bytes": 40 * GiB}),
    "new PyTorch, shared": (new_torch(5, 4, 0.25), "device-busy", {"other_bytes": 34 * GiB}),
    "new PyTorch, cached": (new_torch(39, 30, 8), "fragmented", {}),
    "PyTorch, cached and shared": (torch("2.00 GiB", "3.00 GiB", "1.00 GiB", "6.00 GiB"), "device-busy", {}),
    "new PyTorch, cached and shared": (new_torch(15, 10, 4), "device-busy", {"other_bytes": 24 * GiB}),
    "PyTorch, too large for any share": (
        torch("15.00 GiB", "3.00 GiB", "1.00 GiB", "6.00 GiB"),
        "workspace-too-large",
        {},
    ),
    "PyTorch under WSL, shared": (new_torch(2**34, 4, 2), "device-busy", {"other_bytes": 33 * GiB}),
    "TensorFlow, shared": (STARTED.format("24.00", "8.50") + tensorflow(3 * GiB), "device-busy", {}),
    "TensorFlow, alone": (STARTED.format("9.00", "8.75") + tensorflow(8 * GiB - 9), "workspace-too-large", {}),
    "TensorFlow's other allocator, shared": (
        f"gpu_async_0 cuMemAllocAsync failed to allocate {GiB} bytes: CUDA error: out of memory\n Reported by CUDA: "
        f"Free memory/Total memory: {MiB}/{16 * GiB}\nStats: Limit: {15 * GiB}\nInUse: {GiB}\nMaxInUse: {GiB}",
        "device-busy",
        {"other_bytes": 15 * GiB - MiB},
    ),
    "Kaldi, shared, a small request": (
        ACTIVE.format(900, 4100)
        + f"ERROR (nnet3-train:Malloc():cu-allocator.cc:9) Failed to allocate a memory region of {64 * MiB} bytes.",
        "device-busy",
        {},
    ),
    "PyTorch, host": (
        "DefaultCPUAllocator: can't allocate memory: you tried to allocate 4096 bytes.",
        "host-memory",
        {},
    ),
    "pinned": ("cuda runtime error (2) : out of memory at THCCachingHostAllocator.cpp:278", "host-memory", {}),
    "TensorFlow": (tensorflow(8 * GiB - 9), "workspace-too-large", {"requested_bytes": GiB}),
    "TensorFlow, cached": (tensorflow(3 * GiB), "fragmented", {}),
    "TensorFlow tensor": (
        "OOM when allocating tensor with shape[64,512,512] and type float on /device:GPU:0 by allocator GPU_0_bfc",
        "workspace-too-large",
        {"requested_bytes": 64 * MiB, "dtype": "float32"},
    ),
    "JAX": (
        "jaxlib.xla_extension.XlaRuntimeError: RESOURCE_EXHAUSTED: Out of memory while trying to allocate 4096 bytes.",
        "workspace-too-large",
        {"backend": "jax", "requested_bytes": 4096},
    ),
    "CuPy": (
        "cupy.cuda.memory.OutOfMemoryError: Out of memory allocating 8,000,000,000 bytes (allocated so far: 512 bytes).",
        "workspace-too-large",
        {"requested_bytes": 8 * 10**9},
    ),
    "NumPy": (
        "MemoryError: Unable to allocate 2.00 GiB for an array with shape (16384, 16384) and data type float64",
        "host-memory",
        {"requested_bytes": 2 * GiB},
    ),
    "the first is the cause": (
        ALLOC + raised("save", "RuntimeError: unspecified launch failure"),
        "workspace-too-large",
        {},
    ),
    "a later Op is not its Op": (
        old(9 * GiB, GiB, 4 * GiB) + raised("shared", "MemoryError") + ALLOC,
        "dataset-too-large",
        {"op": None},
    ),
    "a warning gives way": (
        "failed to allocate 2G from device: CUDA_ERROR_OUT_OF_MEMORY\nillegal memory access",
        "context-lost",
        {},
    ),
    "not a failure": (
        "Allocator (GPU_0_bfc) ran out of memory trying to allocate 2.06GiB. The caller indicates that this is not a failure",
        "unknown",
        {},
    ),
    "wrong shapes": (
        raised("main", "ValueError: mismatch") + node("GpuDot22(a, b)", f"[{GPU_MATRIX}]", "[(9, 3), (4, 9)]"),
        "unknown",
        {},
    ),
    "a good start": (
        "Can not use cuDNN on context None: Disabled by dnn.enabled flag\nPreallocating 9/10 Mb",
        "unknown",
        {},
    ),
    "source code": ("try:\n    step()\nexcept MemoryError:\n    pass", "unknown", {}),
    "PyTorch's footer": (
        "CUDA error: an illegal memory access\nCompile with TORCH_USE_CUDA_DSA to enable device-side assertions.",
        "context-lost",
        {"repeats": False},
    ),
    "prose first": (
        'Subject: MemoryError\nI get a memory error. "OOMKilled": false\n' + ALLOC,
        "workspace-too-large",
        {},
    ),
    "a setting's name": (
        "pin_memory=True\n" + new_torch(39, 38, 0.25) + "\nI tried pin_memory=False",
        "workspace-too-large",
        {},
    ),
    "a harmless start": (
        "failed call to cuInit: CUDA_ERROR_NO_DEVICE: no CUDA-capable device is detected\n" + ALLOC,
        "workspace-too-large",
        {},
    ),
    "it started anyway": (
        "Can not use cuDNN on context None: cannot compile\nMapped name None to device cuda",
        "unknown",
        {},
    ),
    "empty": ("", "unknown", {}),
}
