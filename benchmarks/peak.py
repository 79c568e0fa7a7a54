"""The machine's arithmetic peak: the best float32 matrix product that NumPy, torch or oneDNN makes."""

import os
import timeit

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from covey.learners.update.torch_internals import onednn_product


def gigaflops(size: int) -> float:
    array = np.random.default_rng(0).random((size, size), np.float32)
    tensor = torch.from_numpy(array)
    products = lambda: array @ array, lambda: tensor @ tensor, lambda: onednn_product(tensor, tensor)
    seconds = min(min(timeit.repeat(product, number=1, repeat=40)) for product in products)
    return 2 * size**3 / seconds / 1e9


if __name__ == "__main__":
    for threads in sorted({1, os.cpu_count() or 1}):
        torch.set_num_threads(threads)
        with threadpool_limits(threads):
            print(f"{threads} at once: {max(map(gigaflops, (256, 512, 1024))):.0f} GFLOP/s")
