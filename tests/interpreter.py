"""Makes Triton's CPU interpreter compute what a GPU computes, and quickly enough for a test suite.

NumPy has no bf16 or FP8, so the interpreter keeps them as raw bits, which it multiplies as integers and rounds wrongly.
Here torch converts them. It also rounds an FMA twice, which would hide the residual that a real one leaves,
and runs no assembly.
"""

import dataclasses
import warnings
from types import SimpleNamespace

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder, TensorHandle

STORED_AS_BITS = {
    tl.bfloat16: (torch.bfloat16, torch.uint16),
    tl.float8e4nv: (torch.float8_e4m3fn, torch.uint8),
    tl.float8e5: (torch.float8_e5m2, torch.uint8),
}


def _numbers(handle):
    if handle.dtype.scalar not in STORED_AS_BITS:
        return handle.data
    dtype, _ = STORED_AS_BITS[handle.dtype.scalar]
    return torch.from_numpy(np.array(handle.data)).view(dtype).float().numpy()


def _handle(numbers, scalar_type):
    if scalar_type not in STORED_AS_BITS:
        return TensorHandle(numbers.astype(interpreter._get_np_dtype(scalar_type)), scalar_type)
    dtype, bits = STORED_AS_BITS[scalar_type]
    wide = torch.from_numpy(numbers.astype(np.float32))
    if dtype == torch.float8_e4m3fn:
        wide = wide.clamp(-448, 448)  # the GPU's conversion saturates
    return TensorHandle(wide.to(dtype).view(bits).numpy(), scalar_type)


def _convert(builder, source, target, rounding=None):
    return _handle(_numbers(source), target.scalar)


def _dot(builder, left, right, addend, *precision):
    # Tensor cores give K @ Q.T the bits of Q @ K.T, and an fp32 BLAS does not. NumPy's integer matmul is slow.
    product = _numbers(left).astype(np.float64) @ _numbers(right).astype(np.float64)
    return TensorHandle(product.astype(addend.data.dtype) + addend.data, addend.dtype.scalar)


def _fma(builder, left, right, addend):
    return _handle(left.data.astype(np.float64) * right.data + addend.data, addend.dtype.scalar)


def _inline_asm(builder, text, constraints, operands, *details):
    assert text.startswith("tanh.approx.f32 "), f"the interpreter cannot run {text}"
    return SimpleNamespace(get_result=lambda index: _handle(np.tanh(operands[0].data), tl.float32))


def _repair_arithmetic():
    binary_op = InterpreterBuilder.binary_op

    def checked_binary_op(builder, left, right, op):
        assert left.dtype.scalar not in STORED_AS_BITS, "the interpreter cannot compute in this type: convert to fp32"
        return binary_op(builder, left, right, op)

    InterpreterBuilder.binary_op = checked_binary_op
    InterpreterBuilder.cast_impl = InterpreterBuilder.create_fp_to_fp = _convert
    InterpreterBuilder.create_dot = _dot
    InterpreterBuilder.create_fma = _fma
    InterpreterBuilder.create_inline_asm = _inline_asm
    # Like a GPU's, this maximum passes over NaN unless it is asked to propagate it.
    InterpreterBuilder.create_maxnumf = lambda builder, left, right: builder.binary_op(left, right, np.fmax)
    InterpreterBuilder.create_minnumf = lambda builder, left, right: builder.binary_op(left, right, np.fmin)
    # These checks repeat every integer operation in 64 bits, and their result is unused outside debug mode.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)


def _repair_launches():
    launch, patch_language, patch_tensor = (
        GridExecutor.__call__,
        interpreter._patch_lang,
        interpreter._patch_lang_tensor,
    )
    patched_packages = set()

    def quiet_launch(executor, *args, **kwargs):
        patched_packages.clear()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # NumPy's, about infinities and NaN
            return launch(executor, *args, **kwargs)

    def patch_language_once(function):
        # The interpreter would walk all of triton.language again at every call of a device function.
        package = function.__module__.partition(".")[0]
        if package in patched_packages:
            return None
        patched_packages.add(package)
        return patch_language(function)

    def patch_tensor_with_index(tensor, scope):
        # Recent NumPy refuses int() of a one-element array, which Triton 3.6 applies to a loop's bounds.
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda scalar: scalar.handle.data.item())

    GridExecutor.__call__ = quiet_launch
    interpreter._patch_lang = patch_language_once
    interpreter._patch_lang_tensor = patch_tensor_with_index


def repair():
    _repair_arithmetic()
    _repair_launches()
