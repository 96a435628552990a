"""A stand-in for CuPy that builds CUDA C for the host and runs its threads one after another.

Its array refuses to become a NumPy array unasked, and its kernels refuse arguments whose types
differ from their signatures, so mistakes that only a card would punish show here too.
"""

import ctypes
import hashlib
import re
import subprocess
import types

import numpy as np

SHIM = """
#include <cmath>
#include <cstring>
#define __global__
#define __device__ static
#define __noinline__
#define __launch_bounds__(threads)
struct Index { unsigned x; };
static Index blockIdx, blockDim, threadIdx;
static double __longlong_as_double(long long a) { double b; memcpy(&b, &a, 8); return b; }
static long long __double_as_longlong(double a) { long long b; memcpy(&b, &a, 8); return b; }
"""

POINTEE_TYPES = {"const long long*": np.int64, "const int*": np.int32, "const double*": np.float64}
SCALAR_TYPES = {"long long": (np.int64, ctypes.c_int64), "double": (np.float64, ctypes.c_double)}


class DeviceArray:
    transfers = None
    """When this is a list, the sizes in bytes of the copies to the host are added to it."""

    def __init__(self, memory):
        self._memory = memory

    shape = property(lambda self: self._memory.shape)

    def get(self):
        if DeviceArray.transfers is not None:
            DeviceArray.transfers.append(self._memory.nbytes)
        return self._memory.copy()

    def reshape(self, *shape):
        return DeviceArray(self._memory.reshape(*shape))

    def transpose(self, *axes):
        return DeviceArray(self._memory.transpose(*axes))

    def sum(self, axis):
        return DeviceArray(self._memory.sum(axis))

    def __getitem__(self, key):
        return DeviceArray(self._memory[key])

    def __setitem__(self, key, value):
        self._memory[key] = on_device(value)

    def __array__(self, *args, **kwargs):
        raise TypeError("implicit conversion to a NumPy array is not allowed: use .get()")

    def __array_function__(self, function, types, args, kwargs):
        if function is not np.concatenate:
            return NotImplemented
        return DeviceArray(np.concatenate([on_device(part) for part in args[0]], **kwargs))


def on_device(array):
    if not isinstance(array, DeviceArray):
        raise TypeError(f"expected a device array, not {type(array)}")
    return array._memory


def c_argument(c_type, value):
    if c_type in SCALAR_TYPES:
        expected, convert = SCALAR_TYPES[c_type]
        assert type(value) is expected, f"{type(value)} passed for {c_type}"
        return convert(value)
    memory = on_device(value)
    assert memory.flags.c_contiguous
    assert c_type == "void*" or memory.dtype == POINTEE_TYPES[c_type]
    return ctypes.c_void_p(memory.ctypes.data)


def build_module(directory):
    class RawKernel:
        def __init__(self, code, name, options=()):
            assert "--fmad=false" in options
            parameters = re.search(rf"{name}\((.*)\) {{", code)[1]
            self.types, names = zip(
                *(p.rsplit(" ", 1) for p in parameters.split(", ")), strict=True
            )
            launcher = f"""
                extern "C" void launch(unsigned blocks, unsigned threads, {parameters}) {{
                  blockDim.x = threads;
                  for (blockIdx.x = blocks; blockIdx.x-- > 0;)
                    for (threadIdx.x = 0; threadIdx.x < threads; ++threadIdx.x)
                      {name}({", ".join(names)});
                }}"""
            library = directory / f"{hashlib.sha256(code.encode()).hexdigest()}.so"
            if not library.exists():
                command = ["c++", "-xc++", "-", "-w", "-shared", "-fPIC", "-ffp-contract=off"]
                source = (SHIM + code + launcher).encode()
                subprocess.run([*command, "-o", library], input=source, check=True)
            self.launch = ctypes.CDLL(str(library)).launch

        def __call__(self, grid, block, args):
            arguments = [c_argument(*pair) for pair in zip(self.types, args, strict=True)]
            self.launch(*grid, *block, *arguments)

    module = types.ModuleType("cupy")
    module.RawKernel = RawKernel
    module.zeros = lambda shape, dtype: DeviceArray(np.zeros(shape, dtype))
    module.asarray = lambda array: DeviceArray(np.array(array))
    module.get_default_memory_pool = lambda: types.SimpleNamespace(free_bytes=lambda: 0)
    runtime = types.SimpleNamespace(getDeviceCount=lambda: 1, memGetInfo=lambda: (10**9, 10**9))
    runtime.deviceSynchronize = lambda: None
    module.cuda = types.SimpleNamespace(
        runtime=runtime, nvrtc=types.SimpleNamespace(getVersion=lambda: (12, 9))
    )
    return module
