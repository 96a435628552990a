"""A stand-in for CuPy that builds CUDA C for the host and runs its threads one after another.

Its array refuses to become a NumPy array unasked or to mix with one, its functions take only
keywords that CuPy's take, and its kernels refuse arguments whose types differ from their
signatures. So mistakes that only a card would punish show here too.
"""

import ctypes
import functools
import hashlib
import re
import subprocess
import types

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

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


# The part of CuPy 14 that is imitated. Each name has the keywords that it takes there.
REDUCTIONS = {
    **dict.fromkeys(["sum", "prod", "mean"], "axis dtype keepdims"),
    **dict.fromkeys(["all", "any", "max", "min"], "axis keepdims"),
    **dict.fromkeys(["std", "var"], "axis dtype ddof keepdims"),
    "cumsum": "axis dtype",
    "trace": "offset axis1 axis2 dtype",
}
METHODS = {
    **REDUCTIONS,
    **dict.fromkeys(["conj", "dot", "swapaxes", "transpose"], ""),
    **dict.fromkeys(["copy", "flatten", "ravel", "reshape"], "order"),
    "astype": "dtype order copy",
    "diagonal": "offset axis1 axis2",
    "squeeze": "axis",
    "view": "dtype",
}
FUNCTIONS = {
    **REDUCTIONS,
    **dict.fromkeys(["angle", "broadcast_arrays", "broadcast_to", "clip", "dot", "outer"], ""),
    **dict.fromkeys(["moveaxis", "ndim", "reshape", "shape", "swapaxes", "where"], ""),
    **dict.fromkeys(["expand_dims", "roll", "split", "squeeze"], "axis"),
    **dict.fromkeys(["empty_like", "full_like", "ones_like", "zeros_like"], "dtype order shape"),
    **dict.fromkeys(["concatenate", "stack"], "axis dtype"),
    "ascontiguousarray": "dtype",
    "diagonal": "offset axis1 axis2",
    "einsum": "dtype optimize",
    "median": "axis keepdims",
    "tril": "k",
}
LINALG = {
    **dict.fromkeys(["cholesky", "det", "eigh", "eigvalsh", "inv", "slogdet", "solve"], ""),
    "norm": "ord axis keepdims",
}
FFT = dict.fromkeys(["irfftn", "rfftn"], "s axes norm")
CREATORS = dict.fromkeys(["arange", "empty", "eye", "full", "linspace", "ones", "zeros"], "dtype")
UFUNCS = """
    abs absolute add arccos arcsin arctan arctan2 bitwise_and bitwise_or bitwise_xor ceil conjugate
    cos cosh divide equal exp expm1 floor floor_divide fmod greater greater_equal invert isfinite
    isinf isnan left_shift less less_equal log log1p logaddexp logical_and logical_not logical_or
    matmul maximum minimum multiply negative not_equal power remainder right_shift rint sign sin
    sinh sqrt square subtract tan tanh
"""
SCALARS = (bool, int, float, complex, np.number, np.bool_)


class DeviceArray(NDArrayOperatorsMixin):
    transfers = None
    """When this is a list, the sizes in bytes of the copies to the host are added to it."""
    uploads = None
    """The same for copies to the device."""

    def __init__(self, memory):
        self._memory = np.asarray(memory)
        if self._memory.dtype.kind not in "biufc":
            raise ValueError(f"Unsupported dtype {self._memory.dtype}")

    def get(self):
        if DeviceArray.transfers is not None:
            DeviceArray.transfers.append(self._memory.nbytes)
        return self._memory.copy()

    def __getattr__(self, name):
        if name in METHODS:
            return functools.partial(imitated(getattr(np.ndarray, name), METHODS[name]), self)
        if name in ("shape", "dtype", "ndim", "size", "nbytes", "real", "imag", "T", "mT"):
            value = getattr(self._memory, name)
            return DeviceArray(value) if isinstance(value, np.ndarray) else value
        if name in ("item", "tolist", "tobytes"):
            return getattr(self.get(), name)
        raise AttributeError(f"'ndarray' object has no attribute {name!r}")

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())

    def __format__(self, spec):
        return format(self.get(), spec)

    def __len__(self):
        return len(self._memory)

    def __iter__(self):
        return (self[i] for i in range(len(self)))

    def __getitem__(self, key):
        return DeviceArray(self._memory[as_index(key)])

    def __setitem__(self, key, value):
        self._memory[as_index(key)] = as_operand(value)

    def __array__(self, *args, **kwargs):
        raise TypeError("implicit conversion to a NumPy array is not allowed: use .get()")

    def __array_ufunc__(self, ufunc, method, *args, **kwargs):
        is_known = method == "__call__" and ufunc.__name__ in NAMESPACE
        if not is_known or not all(
            isinstance(x, (DeviceArray, np.ndarray, *SCALARS)) for x in args
        ):
            return NotImplemented
        return NAMESPACE[ufunc.__name__](*args, **kwargs)

    def __array_function__(self, function, types, args, kwargs):
        own = NAMESPACE.get(f"{function.__module__}.{function.__name__}".removeprefix("numpy."))
        if own is None or not set(types) <= {DeviceArray, np.ndarray}:
            return NotImplemented
        return own(*args, **kwargs)

    @property
    def __cuda_array_interface__(self):
        return self._memory.__array_interface__

    # Other libraries see this memory where it really is, on the host.
    def __dlpack__(self, **kwargs):
        return self._memory.__dlpack__(**kwargs)

    def __dlpack_device__(self):
        return self._memory.__dlpack_device__()


def on_device(array):
    if not isinstance(array, DeviceArray):
        raise TypeError(f"expected a device array, not {type(array)}")
    return array._memory


def as_operand(value):
    return value if isinstance(value, SCALARS) else on_device(value)


def as_index(key):
    """An index is the one place where CuPy takes NumPy's arrays."""
    if isinstance(key, tuple):
        return tuple(map(as_index, key))
    return on_device(asarray(key)) if isinstance(key, DeviceArray | np.ndarray) else key


def as_option(value):
    if isinstance(value, list | tuple):
        return type(value)(map(as_option, value))
    return on_device(value) if isinstance(value, DeviceArray | np.ndarray) else value


def as_result(value):
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(map(as_result, value))
    return DeviceArray(value) if isinstance(value, np.ndarray | np.generic) else value


def as_arrays(values):
    return [on_device(x) for x in values]


def imitated(function, keywords, first=on_device, others=as_option):
    """NumPy's function, on device arrays only. `first` and `others` check its arguments."""

    def call(head, *args, **kwargs):
        if unknown := kwargs.keys() - keywords.split():
            raise TypeError(f"{function.__name__}() got unexpected keyword arguments {unknown}")
        options = {name: as_option(x) for name, x in kwargs.items()}
        return as_result(function(first(head), *map(others, args), **options))

    return call


def asarray(value, dtype=None):
    if isinstance(value, DeviceArray):
        return value if dtype in (None, value.dtype) else value.astype(dtype)
    if hasattr(value, "__cuda_array_interface__"):
        shared = types.SimpleNamespace(
            __array_interface__=value.__cuda_array_interface__, owner=value
        )
        return DeviceArray(np.asarray(shared, dtype))
    memory = np.array(value, dtype)
    if DeviceArray.uploads is not None:
        DeviceArray.uploads.append(memory.nbytes)
    return DeviceArray(memory)


FIRST_ARGUMENTS = {"concatenate": as_arrays, "stack": as_arrays, "einsum": str}
NAMESPACE = {
    **{
        name: imitated(getattr(np, name), keywords, FIRST_ARGUMENTS.get(name, on_device))
        for name, keywords in FUNCTIONS.items()
    },
    **{f"linalg.{name}": imitated(getattr(np.linalg, name), x) for name, x in LINALG.items()},
    **{f"fft.{name}": imitated(getattr(np.fft, name), x) for name, x in FFT.items()},
    **{name: imitated(getattr(np, name), x, as_option) for name, x in CREATORS.items()},
    **{
        name: imitated(getattr(np, name), "out dtype", as_operand, as_operand)
        for name in UFUNCS.split()
    },
    **{name: getattr(np, name) for name in ("float32", "float64", "complex128", "inf", "pi")},
    "asarray": asarray,
    "asnumpy": lambda array: asarray(array).get(),
    "ndarray": DeviceArray,
}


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
    module.linalg, module.fft = types.SimpleNamespace(), types.SimpleNamespace()
    for path, member in NAMESPACE.items():
        inner, _, name = path.rpartition(".")
        setattr(getattr(module, inner) if inner else module, name, member)
    module.get_default_memory_pool = lambda: types.SimpleNamespace(free_bytes=lambda: 0)
    runtime = types.SimpleNamespace(getDeviceCount=lambda: 1, memGetInfo=lambda: (10**9, 10**9))
    runtime.getDevice = lambda: 0
    runtime.deviceSynchronize = lambda: None
    module.cuda = types.SimpleNamespace(
        runtime=runtime, nvrtc=types.SimpleNamespace(getVersion=lambda: (12, 9))
    )
    return module
