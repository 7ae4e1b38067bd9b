"""Loads machine code and launches it, through the driver API."""

import ctypes
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from . import JitError, binding, checked

_TRAILING_PADDING = bytes(64)  # the driver reads a struct up to its alignment, which a tensor map raises this far
_LARGEST_CLUSTER = 16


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
        self._api, self._device = api(), device
        self._handle = checked(self._api.cuDevicePrimaryCtxRetain(checked(self._api.cuDeviceGet(device))))

    def is_current(self) -> bool:
        status, current = self._api.cuCtxGetCurrent()
        return not status and current == self._handle

    def has_current_part(self) -> bool:
        """Whether a green context of the device is current. It runs the same kernels, on a stream 0 of its own."""
        status, part = self._api.cuStreamGetGreenCtx(0)
        return not status and int(part) != 0 and int(checked(self._api.cuCtxGetDevice())) == self._device

    def __enter__(self) -> None:
        checked(self._api.cuCtxPushCurrent(self._handle))

    def __exit__(self, *_: object) -> None:
        checked(self._api.cuCtxPopCurrent())


primary = functools.cache(Context)
_UNCHANGED = nullcontext()


def context(device: int) -> AbstractContextManager[None]:
    """Where to launch. As a rule that is current already, and asking is cheaper than entering and leaving it."""
    whole = primary(device)
    return _UNCHANGED if whole.is_current() or whole.has_current_part() else whole


class Kernel:
    """A kernel that takes one struct, loaded in the current context for the life of the process.

    Unless it `may_overlap` the one before it, a launch as a dependent is an ordinary one.
    """

    def __init__(
        self, cubin: bytes, name: str, threads: int, shared_bytes: int = 0, *, may_overlap: bool = False
    ) -> None:
        driver = api()
        module = checked(driver.cuModuleLoadData(cubin))
        self._function = checked(driver.cuModuleGetFunction(module, name.encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver.cuFuncSetAttribute(self._function, limit, shared_bytes))
        self._launch, self._threads, self._shared_bytes = driver.cuLaunchKernelEx, threads, shared_bytes
        self._may_overlap = may_overlap

    def launch(self, blocks: int, struct: bytes, stream: int, *, dependent: bool = False, cluster: int = 0) -> None:
        """A dependent kernel may start before the stream's previous one has ended, and has to wait for it itself.

        A `cluster` is one of the sizes that `resident_clusters` has allowed.
        """
        padded = struct + _TRAILING_PADDING
        pointer = ctypes.c_char_p(padded)
        dependent &= self._may_overlap
        config = _launch_config(blocks, self._threads, self._shared_bytes, stream, dependent, cluster)
        checked(self._launch(config, self._function, ctypes.addressof(pointer), 0))

    def resident_clusters(self) -> dict[int, int]:
        """For each number of blocks that a cluster can have, how many such clusters the card runs at a time."""
        driver, counts = api(), {}
        large = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_NON_PORTABLE_CLUSTER_SIZE_ALLOWED
        checked(driver.cuFuncSetAttribute(self._function, large, 1))
        for size in range(1, _LARGEST_CLUSTER + 1):
            config = _launch_config(size, self._threads, self._shared_bytes, 0, False, size)
            refused, count = driver.cuOccupancyMaxActiveClusters(self._function, config)
            if not refused and count:
                counts[size] = count
        return counts


@functools.lru_cache(maxsize=1024)
def _launch_config(blocks: int, threads: int, shared_bytes: int, stream: int, dependent: bool, cluster: int) -> Any:
    driver = api()
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
    config.sharedMemBytes, config.hStream = shared_bytes, driver.CUstream(stream)
    attributes = []

    def value_of(name: str) -> Any:
        attributes.append(driver.CUlaunchAttribute())
        attributes[-1].id = getattr(driver.CUlaunchAttributeID, f"CU_LAUNCH_ATTRIBUTE_{name}")
        return attributes[-1].value

    if dependent:
        value_of("PROGRAMMATIC_STREAM_SERIALIZATION").programmaticStreamSerializationAllowed = 1
    if cluster:
        size = value_of("CLUSTER_DIMENSION").clusterDim
        size.x, size.y, size.z = cluster, 1, 1
        balanced = driver.CUclusterSchedulingPolicy.CU_CLUSTER_SCHEDULING_POLICY_LOAD_BALANCING
        value_of("CLUSTER_SCHEDULING_POLICY_PREFERENCE").clusterSchedulingPolicyPreference = balanced
    if attributes:
        config.attrs, config.numAttrs = attributes, len(attributes)
    return config


def read_word(address: int, stream: int) -> int:
    """Waits for the stream, and for nothing else."""
    word = ctypes.c_uint32()
    checked(api().cuMemcpyDtoHAsync(ctypes.addressof(word), address, 4, stream))
    checked(api().cuStreamSynchronize(stream))
    return word.value


@contextmanager
def beside_captures() -> Iterator[None]:
    """Lets this thread allocate and wait, which would otherwise spoil a capture that another thread is making."""
    driver = api()
    mode = checked(driver.cuThreadExchangeStreamCaptureMode(driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
    try:
        yield
    finally:
        driver.cuThreadExchangeStreamCaptureMode(mode)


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
