"""Replaces the ops in an exported program by the Triton kernels that would serve them."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch.export import ExportedProgram


def lower_to_triton(program: "ExportedProgram") -> "ExportedProgram":
    """A program in which Triton kernels stand for these ops, so that its AOTInductor package needs no Python.

    Give the result to `torch._inductor.aoti_compile_and_package`, in this process: it cannot be saved. `program` must
    be on the GPU that the package is for, and is left as it is. Batch and lengths stay as dynamic as they were
    exported. Tiles, and `precision="auto"`, are chosen for the example inputs.

    Raises:
        ValueError: if a call names another back end, needs a gradient, or has a dynamic head size or page size.
    """
    from .program import lower  # imports Triton and much of the compiler

    return lower(program)
