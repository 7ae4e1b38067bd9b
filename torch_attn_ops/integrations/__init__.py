"""Runs other programs' attention on these ops, one module for each host. None imports its host until it is used."""

from . import comfyui, context_parallel, diffusers, layers, sdpa, transformers

__all__ = ["comfyui", "context_parallel", "diffusers", "layers", "sdpa", "transformers"]
