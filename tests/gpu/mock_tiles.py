"""Runs `in_tiles`'s CUDA C on the mock GPU. Each thread is a coroutine, and runs until it must wait for others."""

import ctypes
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import numpy as np

from tests.gpu import mock_gpu
from tropism.capture.tiles import nvrtc

BEFORE = r"""
#include <math.h>
#include <string.h>
#include <ucontext.h>
#undef INFINITY
#undef NAN
#define asm
#define volatile(...)
#define __device__
#define __forceinline__ inline
#define __global__
#define __shared__
#define __launch_bounds__(...)
static struct { unsigned x; } threadIdx, blockIdx, gridDim;
static ucontext_t scheduler, contexts[1024];
static unsigned arrived[33], rounds[33], threads;  // for each warp, and for the block
static float given[1024][6];
float work[1 << 16];

static float __int_as_float(int x) { float y; memcpy(&y, &x, 4); return y; }
static int __float_as_int(float x) { int y; memcpy(&y, &x, 4); return y; }
static void meet(unsigned place, unsigned count) {
    unsigned round = rounds[place];
    if (++arrived[place] == count) arrived[place] = 0, rounds[place]++;
    while (rounds[place] == round) swapcontext(&contexts[threadIdx.x], &scheduler);
}
static void __syncthreads() { meet(32, threads); }
static void meet_warp() { meet(threadIdx.x / 32, 32); }
static float __shfl_xor_sync(unsigned, float x, int apart) {
    given[threadIdx.x][0] = x;
    meet_warp();
    x = given[threadIdx.x ^ apart][0];
    meet_warp();
    return x;
}
static void mma(float* c, const float* a, const float* b) {
    unsigned first = threadIdx.x / 32 * 32, g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    for (int j = 0; j < 6; j++)
        given[threadIdx.x][j] = __int_as_float(__float_as_int(j < 4 ? a[j] : b[j - 4]) & ~0x1fff);
    meet_warp();
    for (int j = 0; j < 4; j++) for (int k = 0; k < 8; k++)
        c[j] += given[first + 4 * g + k % 4][j / 2 + k / 4 * 2] * given[first + 4 * (2 * t + j % 2) + k % 4][4 + k / 4];
    meet_warp();
}
"""
AFTER = r"""
static Given* argument;
static bool has_ended[THREADS];
static char stacks[THREADS][1 << 16];
static void run_thread() { tiles(*argument); has_ended[threadIdx.x] = true; }

extern "C" void launch(unsigned blocks, Given* words) {
    argument = words, gridDim.x = blocks, threads = THREADS;
    for (blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++) {
        memset(work, 255, sizeof work);
        for (unsigned n = 0; n < THREADS; n++) {
            getcontext(&contexts[n]);
            contexts[n].uc_stack = {stacks[n], 0, sizeof stacks[n]}, contexts[n].uc_link = &scheduler;
            makecontext(&contexts[n], run_thread, 0);
            has_ended[n] = false;
        }
        for (unsigned left = THREADS, turn = blockIdx.x; left; turn++) for (unsigned n = 0; n < THREADS; n++) {
            threadIdx.x = turn % 2 ? n : THREADS - 1 - n;  // a missing wait shows in one order or the other
            if (has_ended[threadIdx.x]) continue;
            swapcontext(&scheduler, &contexts[threadIdx.x]);
            left -= has_ended[threadIdx.x];
        }
    }
}
"""
sources = []


@cache
class Kernel:
    most_blocks = 2

    def __init__(self, source, threads, shared_bytes, device):
        sources.append(source)
        with tempfile.TemporaryDirectory() as folder:
            command = ["c++", "-x", "c++", "-", "-w", "-shared", "-fPIC", "-o", library := Path(folder) / "tiles.so"]
            subprocess.run(command, input=BEFORE + source + AFTER, text=True, check=True)
            self._library = ctypes.CDLL(library)

    def __call__(self, blocks, tiles, *tensors):
        structure = np.array([tiles, *(x.data_ptr() for x in tensors)], np.uint64)
        mock_gpu.launch(lambda kept=tensors: self._library.launch(blocks, structure.ctypes))


nvrtc.Kernel, nvrtc.chip_of = Kernel, lambda device: nvrtc.Chip(90, 2, 227 << 10)
