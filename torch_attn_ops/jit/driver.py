"""Loads machine code and launches it, through the driver API."""

import ctypes
import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from . import JitError, binding, checked

_TRAILING_PADDING = bytes(64)  # the driver reads a struct up to its alignment, which a tensor map raises this far


@functools.cache
def api() -> Any:
    driver = binding("driver")
    try:
        checked(driver.cuInit(0))
    except (RuntimeError, OSError) as error:  # the bindings load the library on the first call
        raise JitError(f"the CUDA driver cannot be started: {error}") from error
    return driver


class Context:
    """Makes a device's primary context, which torch uses too, current inside a `with` block.

    The calling thread may have another device current, or none at all; it gets back what it had.
    """

    def __init__(self, device: int) -> None:
        self._api = api()
        self._handle = checked(self._api.cuDevicePrimaryCtxRetain(checked(self._api.cuDeviceGet(device))))

    def __enter__(self) -> None:
        checked(self._api.cuCtxPushCurrent(self._handle))

    def __exit__(self, *_: object) -> None:
        checked(self._api.cuCtxPopCurrent())


@functools.cache
def context(device: int) -> Context:
    return Context(device)


class Kernel:
    """A kernel that takes one struct, loaded in the current context for the life of the process."""

    def __init__(self, cubin: bytes, name: str, threads: int, shared_bytes: int = 0) -> None:
        driver = api()
        module = checked(driver.cuModuleLoadData(cubin))
        self._function = checked(driver.cuModuleGetFunction(module, name.encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver.cuFuncSetAttribute(self._function, limit, shared_bytes))
        self._threads, self._shared_bytes = threads, shared_bytes

    def launch(self, blocks: int, struct: bytes, stream: int, *, dependent: bool = False) -> None:
        """A dependent kernel may start before the stream's previous one has ended, and has to wait for it itself."""
        padded = struct + _TRAILING_PADDING
        pointer = ctypes.c_char_p(padded)
        config = _launch_config(blocks, self._threads, self._shared_bytes, stream, dependent)
        checked(api().cuLaunchKernelEx(config, self._function, ctypes.addressof(pointer), 0))


@functools.lru_cache(maxsize=1024)
def _launch_config(blocks: int, threads: int, shared_bytes: int, stream: int, dependent: bool) -> Any:
    driver = api()
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream = shared_bytes, driver.CUstream(stream)
    if dependent:
        attribute = driver.CUlaunchAttribute()
        attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        config.attrs, config.numAttrs = [attribute], 1
    return config


def zero_word(address: int, stream: int) -> None:
    checked(api().cuMemsetD32Async(address, 0, 1, stream))


def read_word(address: int, stream: int) -> int:
    """Waits for the stream, and for nothing else."""
    word = ctypes.c_uint32()
    checked(api().cuMemcpyDtoHAsync(ctypes.addressof(word), address, 4, stream))
    checked(api().cuStreamSynchronize(stream))
    return word.value


@contextmanager
def recorded(work: Callable[[], None], stream: int) -> Iterator[Callable[[], None]]:
    """Captures what `work` puts on the stream as a CUDA graph, and yields a function that replays it there."""
    driver = api()
    checked(driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL))
    try:
        work()
    finally:
        graph = checked(driver.cuStreamEndCapture(stream))
    try:
        runnable = checked(driver.cuGraphInstantiate(graph, 0))
    finally:
        driver.cuGraphDestroy(graph)
    try:
        yield lambda: checked(driver.cuGraphLaunch(runnable, stream))
    finally:
        driver.cuGraphExecDestroy(runnable)
