"""Generates and compiles the CUDA code of updates, without a GPU. It patches torch, so it needs a process.

    python -m tests.learners.cuda_code FOLDER [NAME ...]

A run's learner is put on the meta device, where a trace still tells the device's tensors from the host's.
Inductor gets those traces with fake CUDA tensors and an H100's properties, and Triton compiles its kernels
for that card. Nothing is run. FOLDER gets the code, and `found.json`.
"""

import ast
import json
import os
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
from torch._inductor import compile_fx, config
from torch._inductor.codecache import PyCodeCache
from torch._inductor.graph import GraphLowering
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.utils._python_dispatch import TorchDispatchMode

import covey
from covey.learners.ppo.learner import PPOLearner
from covey.learners.update.compiling import graphs, span
from tests.gpu.test_on_a_gpu import RUNS
from tests.helpers import QUIET, log_of

CPU, META, CUDA = map(torch.device, ("cpu", "meta", "cuda:0"))
H100 = SimpleNamespace(
    name="H100",
    gcnArchName="H100",  # What a build without CUDA reads in place of the name.
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65_536,
    max_threads_per_multi_processor=2_048,
    warp_size=32,
    total_memory=80 * 2**30,
)
GUARD = """
#include <c10/core/impl/DeviceGuardImplInterface.h>
C10_REGISTER_GUARD_IMPL(CUDA, c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::CUDA>);
"""


def planted(fault):
    """PPO, with its loss multiplied by `fault(loss)`."""

    class Learner(PPOLearner):
        def _loss(self, *batch):
            loss, outputs = super()._loss(*batch)
            return loss * fault(loss.detach()), outputs

    class Planted(covey.PPO):
        def learner(self, updater, generator):
            return Learner(self, updater, generator)

    return {"algorithm": Planted, "env": "CartPole-v1", "hidden": [], "rollout_steps": 8, "steps": 1}


BETA = torch.tensor(0.5)
SHORT = {"steps": 260}
CASES = {
    **{name: settings | SHORT for name, settings in RUNS.items()},
    "sac": RUNS["sac"] | SHORT | {"samples_per_insert": 8},
    "host tensor": planted(lambda loss: BETA),
    "copy to the host": planted(lambda loss: loss.cpu()),
    "item": planted(lambda loss: loss.item()),
}


class ReadsOnes(TorchDispatchMode):
    """A meta tensor has no values, and a round ends by reading some. In a trace, a reading raises."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if get_proxy_mode():
            return func(*args, **kwargs)
        if func is torch.ops.aten._local_scalar_dense.default and args[0].is_meta:
            return torch.ones((), dtype=args[0].dtype).item()
        if func is torch.ops.aten._to_copy.default and args[0].is_meta and kwargs.get("device") == CPU:
            return torch.ones_like(args[0], **kwargs)
        return func(*args, **kwargs)


def updates_of(settings, folder):
    """What a run asks the compiler for, and its warnings that it cannot compile or capture something."""
    updates = []

    def keep(module, arguments):
        updates.append((module, arguments))
        return lambda *tensors: None

    with (
        patch("covey.cluster.workers.learner.device_for", lambda asked: META),
        patch.object(graphs, "compile_graph", keep),
        patch.object(span, "_CudaGraph", span._Loop),
        patch.object(torch.UntypedStorage, "data_ptr", lambda storage: storage._cdata),  # On meta, all are 0.
        ReadsOnes(),
    ):
        result = covey.train(**settings, dir=folder, inline=True, compile=True, eval_every=0, **QUIET)
    return updates, re.findall(r"update cannot be .*", log_of(result))


def register_device_guard(folder):
    """Even a fake CUDA tensor needs one, and torch's CPU build has none."""
    root, library = Path(torch.__file__).parent, folder / "guard.so"
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{root}/include", f"-L{root}/lib", "-lc10"]
    command = [os.environ.get("CXX", "g++"), "-xc++", "-", *flags, "-o", library]
    subprocess.run(command, input=GUARD, text=True, check=True, timeout=120)
    torch.ops.load_library(library)


def pretend_h100(stack):
    for name, value in {
        "torch.cuda.get_device_properties": H100,
        "torch.cuda.get_device_capability": (H100.major, H100.minor),
        "torch.cuda.current_device": 0,
        "torch._dynamo.device_interface.CudaInterface.get_device_properties": H100,
        "torch._dynamo.device_interface.CudaInterface.is_available": True,
        "torch._dynamo.device_interface.CudaInterface.Worker.get_device_properties": H100,
        "torch.utils._triton.triton_hash_with_backend": "H100",
        "torch._inductor.runtime.triton_helpers.set_driver_to_gpu": None,
    }.items():
        stack.enter_context(patch(name, return_value=value))
    # Each of these would compute on the device, or ask for its driver.
    off = ("joint_graph_constant_folding", "shape_padding", "use_static_cuda_launcher")
    stack.enter_context(config.patch(dict.fromkeys(off, False) | {"force_disable_caches": True}))


class Generated(BaseException):
    """Ends a compilation before it loads the code, past all that would handle an error."""


def code_of(module, arguments):
    def stop(lowering):
        raise Generated(lowering.codegen()[0].value)

    def on_cuda(value):
        return CUDA if isinstance(value, torch.device) and value == META else value

    for node in module.graph.nodes:
        node.args, node.kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), on_cuda)
    module.recompile()
    with FakeTensorMode():
        fakes = [
            torch.empty_strided(one.shape, one.stride(), dtype=one.dtype, device=on_cuda(one.device))
            for one in arguments
        ]
    with (
        patch("torch._inductor.standalone_compile", lambda *given, **_: compile_fx.compile_fx(*given)),
        patch.object(GraphLowering, "compile_to_module", stop),
    ):
        try:
            graphs.compile_graph(module, fakes)
        except Generated as generated:
            return generated.args[0]
    raise AssertionError("no code was generated")


def compile_kernels(code):
    """For each kernel, the size of its machine code in each configuration that torch would time."""
    sizes = []
    for node in ast.walk(ast.parse(code)):
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "async_compile.triton":
            name, source = map(ast.literal_eval, node.args)
            kernel = getattr(PyCodeCache.load(source), name)
            sizes.append([len(kernel._precompile_config(one).kernel.asm["cubin"]) for one in kernel.configs])
    return sizes


def call_of(code):
    """The lines that run for each update."""
    (call,) = (node for node in ast.walk(ast.parse(code)) if getattr(node, "name", None) == "call")
    return [line.strip() for line in ast.unparse(call).splitlines()]


def main(folder, names):
    runs = {name: updates_of(CASES[name], folder / name) for name in names}
    if not torch.backends.cuda.is_built():
        register_device_guard(folder)
    torch.use_deterministic_algorithms(True)  # As in lockstep.
    found = {}
    with ExitStack() as stack:
        pretend_h100(stack)
        for name, (updates, warnings) in runs.items():
            codes = [code_of(*update) for update in updates]
            (folder / f"{name}.py").write_text("\n".join(codes))
            found[name] = {
                "warnings": warnings,
                "calls": [line for code in codes for line in call_of(code)],
                "kernels": [size for code in codes if name in RUNS for size in compile_kernels(code)],
            }
    (folder / "found.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:] or CASES)
