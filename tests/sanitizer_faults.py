"""A kernel with a fault for each of compute-sanitizer's tools, to show that they are watching.

python -m tests.sanitizer_faults memcheck
"""

import struct
import sys

import torch

from torch_attn_ops.jit import driver, nvrtc

FAULTS = {
    "memcheck": "words[threadIdx.x + 1] = 0;",
    "initcheck": "words[threadIdx.x] += 1;",
    "racecheck": "__shared__ volatile int own[64]; own[threadIdx.x] = 1; words[threadIdx.x] = own[63 - threadIdx.x];",
    "synccheck": "if (threadIdx.x < 17) __syncwarp(0xffff);",
}


def main(tool):
    source = f'extern "C" __global__ void faulty(int* words) {{ {FAULTS[tool]} }}'
    words = torch.empty(64, dtype=torch.int32, device="cuda")
    program = nvrtc.Program("faulty", source, {}, "sm_{}{}".format(*torch.cuda.get_device_capability()))
    with driver.context(words.device.index):
        kernel = driver.Kernel(nvrtc.compile_program(program).cubin, "faulty", len(words))
        kernel.launch(1, struct.pack("=Q", words.data_ptr()), 0)
    torch.cuda.synchronize()


if __name__ == "__main__":
    main(*sys.argv[1:])
