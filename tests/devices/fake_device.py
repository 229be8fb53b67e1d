"""A fake CUDA device: tensors that report `cuda:0` and hold CPU data.

Code runs its CUDA branches on it. It records the calls that a real GPU would reject or would not repeat bit for bit,
and counts kernel launches and synchronizations. A registered operator counts as one launch, and runs its CPU
implementation. Caches retain fake tensors, so it needs a process of its own, with one thread.
"""

import sys
from collections import Counter
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

FAKE_ATTRIBUTES = {"device": torch.device("cuda", 0), "is_cuda": True, "is_cpu": False}
TOTAL_MEMORY = 80 << 30
TRANSFER_FUNCTIONS = {"to", "cpu", "cuda"}
INDEXING_FUNCTIONS = {"__getitem__", "__setitem__"}
FUNCTIONS_WITHOUT_CPU_SCALARS = {"cat", "stack"}  # Elsewhere, a 0-dimensional CPU tensor counts as a number.
PYTHON_DATA_FACTORIES = {"tensor", "as_tensor", "new_tensor"}
MODULE_INTERNALS = {"_parse_to", "_has_compatible_shallow_copy_type", "__set__"}  # used by `Module.to`

# Kernels, by their names in ATen.
SYNCHRONIZING_KERNELS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "bincount", "_linalg_check_errors"}
SYNCHRONIZING_KERNELS |= {"_unique2", "unique_consecutive", "unique_dim"}
UNORDERED_SUM_KERNELS = {"scatter_add", "index_add", "scatter_reduce", "index_reduce", "cumsum", "histc", "bincount"}
FLOAT_ONLY_KERNELS = {"mm", "bmm", "addmm", "baddbmm", "mv", "dot", "convolution"}
LAUNCH_FREE_KERNELS = {"empty", "empty_like", "new_empty", "empty_strided", "_unsafe_view", "_local_scalar_dense"}


def iterate_tensors(value):
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from iterate_tensors(item)


def is_on_gpu(tensor):
    """The flag is an attribute of the storage, so that views share it."""
    return hasattr(tensor.untyped_storage(), "on_gpu")


def get_call_site():
    """Return the innermost module and line outside torch and this file."""
    frame = sys._getframe()
    while frame.f_globals is globals() or frame.f_globals["__name__"].split(".")[0] == "torch":
        frame = frame.f_back
    return f"{frame.f_globals['__name__']}:{frame.f_lineno}"


class DeviceLog:
    """The device's launches, synchronizations and errors, by call site."""

    def __init__(self):
        self.launches = Counter()
        self.synchronizations = Counter()
        self.errors = set()

    def record_error(self, message):
        self.errors.add(f"{get_call_site()}: {message}")

    def record_launch(self):
        self.launches[get_call_site()] += 1

    def record_synchronization(self):
        """The host blocks for a value, for a size, or for a copy in either direction."""
        self.synchronizations[get_call_site()] += 1


class KernelMode(TorchDispatchMode):
    """Intercepts the kernels into which one call on the device decomposes."""

    def __init__(self, log):
        super().__init__()
        self.log = log

    def __torch_dispatch__(self, kernel, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        name = kernel.overloadpacket.__name__.rstrip("_")
        if kernel.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            with self:
                return kernel._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        has_floats = any(tensor.is_floating_point() or tensor.is_complex() for tensor in iterate_tensors(args))
        if name in UNORDERED_SUM_KERNELS and has_floats:
            self.log.record_error(f"{name} adds floats in a nondeterministic order")
        if name in FLOAT_ONLY_KERNELS and not has_floats:
            self.log.record_error(f"{name} has no kernel for integers")
        if torch.Tag.nondeterministic_seeded in kernel.tags and "attention" not in name:
            self.log.record_error(f"{name} draws random numbers on the device")
        indices = iterate_tensors(args[1]) if name in ("index", "index_put") else ()
        if name in SYNCHRONIZING_KERNELS or any(index.dtype == torch.bool for index in indices):
            self.log.record_synchronization()
        if not kernel.is_view and name not in LAUNCH_FREE_KERNELS:
            self.log.record_launch()
        return kernel(*args, **kwargs)


class PlacementMode(TorchFunctionMode):
    """Intercepts every call, and tracks the device of its tensors."""

    def __init__(self, log):
        super().__init__()
        self.log = log
        self.kernel_mode = KernelMode(log)

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = {key: value for key, value in (kwargs or {}).items() if key != "pin_memory"}
        name = function.__name__
        if name == "__get__":
            attribute = getattr(function.__self__, "__name__", None)
            return (
                FAKE_ATTRIBUTES[attribute] if attribute in FAKE_ATTRIBUTES and is_on_gpu(args[0]) else function(*args)
            )
        if name in MODULE_INTERNALS:
            return function(*args, **kwargs)
        if name in ("pin_memory", "record_stream"):
            return args[0]
        if name in TRANSFER_FUNCTIONS:
            return self.transfer_tensor(name, args[0], args[1:], kwargs)
        inputs = list(iterate_tensors((args, kwargs)))
        runs_on_gpu = any(map(is_on_gpu, inputs))
        if runs_on_gpu:
            self.check_inputs(name, inputs, args)
        if kwargs.get("device") is not None:
            runs_on_gpu = torch.device(kwargs["device"]).type == "cuda"
            kwargs["device"] = "cpu"
        if not runs_on_gpu:
            return function(*args, **kwargs)
        if name in PYTHON_DATA_FACTORIES:
            return self.transfer_tensor("cuda", function(*args, **kwargs), (), {})
        with self.kernel_mode:
            result = function(*args, **kwargs)
        input_storages = [tensor.untyped_storage() for tensor in inputs]
        for tensor in iterate_tensors(result):
            if not any(tensor.untyped_storage() is storage for storage in input_storages):
                tensor.untyped_storage().on_gpu = True
        return result

    def check_inputs(self, name, inputs, args):
        """Record the errors and synchronizations of a call with at least one tensor on the device."""
        cpu_inputs = [
            tensor
            for tensor in inputs
            if not is_on_gpu(tensor) and (tensor.dim() or name in FUNCTIONS_WITHOUT_CPU_SCALARS)
        ]
        if name in INDEXING_FUNCTIONS and is_on_gpu(args[0]):
            indices = args[1] if isinstance(args[1], tuple) else (args[1],)
            uploaded = [index for index in indices if isinstance(index, list) or id(index) in map(id, cpu_inputs)]
            cpu_inputs = [tensor for tensor in cpu_inputs if id(tensor) not in map(id, uploaded)]
            if uploaded:
                self.log.record_synchronization()
        if name in ("numpy", "__array__"):
            self.log.record_error("NumPy cannot read a tensor on the device")
        elif name == "tolist" or (name == "copy_" and cpu_inputs):
            self.log.record_synchronization()
        elif cpu_inputs:
            self.log.record_error(f"{name} mixes tensors on the CPU and on the device")

    def transfer_tensor(self, name, tensor, args, kwargs):
        target = name if name != "to" else kwargs.get("device")
        dtype = kwargs.get("dtype")
        for argument in args:
            if isinstance(argument, torch.Tensor):
                target = "cuda" if is_on_gpu(argument) else "cpu"
                dtype = argument.dtype
            elif isinstance(argument, torch.dtype):
                dtype = argument
            elif isinstance(argument, str | torch.device):
                target = argument
        ends_on_gpu = is_on_gpu(tensor) if target is None else torch.device(target).type == "cuda"
        changes_device = ends_on_gpu != is_on_gpu(tensor)
        if changes_device and not kwargs.get("non_blocking"):
            self.log.record_synchronization()
        memory_format = kwargs.get("memory_format", torch.preserve_format)
        copy = changes_device or kwargs.get("copy", False)
        result = tensor.to(dtype or tensor.dtype, copy=copy, memory_format=memory_format)
        if ends_on_gpu and result is not tensor:
            result.untyped_storage().on_gpu = True
            self.log.record_launch()
        return result


class FakeStream(torch.Stream):
    def wait_stream(self, stream):
        """Streams wait for each other on the device, so the host does not block."""


@contextmanager
def use_fake_gpu():
    """Make `cuda` the fake device within this context, and yield its `DeviceLog`."""
    log = DeviceLog()
    return_values = {
        "is_available": True,
        "device_count": 1,
        "current_device": 0,
        "synchronize": None,
        "get_device_properties": SimpleNamespace(total_memory=TOTAL_MEMORY, major=9, minor=0),
        "Stream": mock.Mock(),
        "current_stream": FakeStream("cpu"),
        "stream": nullcontext(),
    }
    stubs = {name: mock.Mock(return_value=value) for name, value in return_values.items()}
    with mock.patch.multiple(torch.cuda, **stubs), PlacementMode(log):
        yield log
