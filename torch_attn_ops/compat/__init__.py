"""Other attention libraries' interfaces, one module each. They translate arguments, and the ops do the work."""

from . import flash_attn, flash_attn_3, flash_attn_fp8, flash_attn_triton, sageattention, sgl_kernel
from ._install import install

__all__ = [
    "flash_attn",
    "flash_attn_3",
    "flash_attn_fp8",
    "flash_attn_triton",
    "install",
    "sageattention",
    "sgl_kernel",
]
