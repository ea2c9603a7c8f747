"""A small array library for CUDA, with DLPack and a stream of its own, straight on the driver."""

import ctypes
from ctypes import POINTER, byref, c_int32, c_int64, c_size_t, c_uint8, c_uint16, c_uint64, c_void_p

import numpy as np

DRIVER = ctypes.CDLL("libcuda.so.1")
NON_BLOCKING = 1


def cuda(name, *arguments):
    assert getattr(DRIVER, name)(*arguments) == 0, name


class Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_uint64),
        ("device", c_int32 * 2),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
        ("context", c_void_p),
        ("deleter", ctypes.CFUNCTYPE(None, c_void_p)),
    )


# The tensors that have been exported and not deleted, by their addresses.
EXPORTS = {}
DELETER = ctypes.CFUNCTYPE(None, c_void_p)(lambda address: EXPORTS.pop(address) and None)
NEW_CAPSULE = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, ctypes.c_char_p, c_void_p)(
    ("PyCapsule_New", ctypes.pythonapi)
)


class Stream:
    def __init__(self, ordinal):
        self.ordinal, self.context, self.handle = ordinal, c_void_p(), c_void_p()
        cuda("cuInit", 0)
        cuda("cuDevicePrimaryCtxRetain", byref(self.context), ordinal)
        self.call("cuStreamCreate", byref(self.handle), NON_BLOCKING)

    def __cuda_stream__(self):
        return 0, self.handle.value

    def call(self, name, *arguments):
        cuda("cuCtxSetCurrent", self.context)
        cuda(name, *arguments)

    def come_before(self, other):
        event = c_void_p()
        self.call("cuEventCreate", byref(event), 0)
        self.call("cuEventRecord", event, self.handle)
        self.call("cuStreamWaitEvent", c_void_p(other), event, 0)
        self.call("cuEventDestroy_v2", event)


class CudaArray:
    """A copy of a host array of uint32. DLPack shows the part of it that `view` picks."""

    def __init__(self, stream, host, view=lambda x: x):
        self.stream, self.host, self.view, self.address = stream, host, view(host), c_uint64()
        self.bytes = c_size_t(host.nbytes)
        stream.call("cuMemAlloc_v2", byref(self.address), self.bytes)
        stream.call("cuMemcpyHtoD_v2", self.address, c_void_p(host.ctypes.data), self.bytes)
        stream.call("cuStreamSynchronize", None)

    def add(self, addend):
        """Launches a kernel of the stand-in's, behind one that takes a while."""
        handle, count = self.stream.handle, c_uint64(self.host.size)
        self.stream.call("allfold_cuda_rig_delay", handle, c_uint64(20_000))
        self.stream.call("allfold_cuda_rig_add", handle, self.address, count, addend)

    def to_numpy(self):
        copy = np.empty_like(self.host)
        self.stream.call("cuStreamSynchronize", self.stream.handle)
        self.stream.call("cuMemcpyDtoH_v2", c_void_p(copy.ctypes.data), self.address, self.bytes)
        return copy

    def __dlpack_device__(self):
        return 2, self.stream.ordinal

    def __dlpack__(self, *, stream):
        assert stream not in (None, 0)
        if stream != self.stream.handle.value:
            self.stream.come_before(stream)
        view, axes = self.view, c_int64 * self.view.ndim
        tensor = Tensor(self.address.value, self.__dlpack_device__(), view.ndim, 1, 32, 1)
        tensor.shape, tensor.strides = axes(*view.shape), axes(*(it // 4 for it in view.strides))
        tensor.byte_offset, tensor.deleter = view.ctypes.data - self.host.ctypes.data, DELETER
        EXPORTS[ctypes.addressof(tensor)] = tensor
        return NEW_CAPSULE(ctypes.addressof(tensor), b"dltensor", None)
