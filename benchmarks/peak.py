"""The machine's arithmetic peak: the best float32 matrix product that NumPy or torch makes."""

import os
import timeit

import numpy as np
import torch
from threadpoolctl import threadpool_limits


def gigaflops(size: int) -> float:
    array = np.random.default_rng(0).random((size, size), np.float32)
    seconds = min(
        min(timeit.repeat(lambda matrix=matrix: matrix @ matrix, number=1, repeat=40))
        for matrix in (array, torch.from_numpy(array))
    )
    return 2 * size**3 / seconds / 1e9


if __name__ == "__main__":
    for threads in sorted({1, os.cpu_count() or 1}):
        torch.set_num_threads(threads)
        with threadpool_limits(threads):
            print(f"{threads} at once: {max(map(gigaflops, (256, 512, 1024))):.0f} GFLOP/s")
