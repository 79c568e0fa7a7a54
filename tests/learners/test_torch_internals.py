import ast
import re

import pytest
import torch

import covey
from covey.learners.update import torch_internals
from tests.helpers import ROOT, finish, launch
from tests.learners.test_optimizers import INPUTS, Groups

PRIVATE = re.compile(r"torch(\.\w+)*\.(_[A-Za-z]|fx\.experimental)")


def trained(compile=False):
    groups = Groups(compile)
    target = covey.extend.TargetNetwork(groups.critic)
    groups.round()
    groups.updater.step(lambda inputs: (groups.loss(inputs)[0] * torch.nan, {}), INPUTS)
    groups.round()
    target.polyak(0.3)
    return groups.weights(), target.get_state(), groups.updater.skipped


def break_it(monkeypatch, path, how):
    if how == "missing":
        monkeypatch.delattr(path)
    else:
        monkeypatch.setattr(path, lambda *, renamed: None)


@pytest.mark.parametrize("how", ["missing", "signature"])
@pytest.mark.parametrize("path", ["fx.experimental.proxy_tensor.make_fx", "_inductor.standalone_compile"])
def test_a_compiler_that_has_changed_leaves_a_note_and_eager_updates(monkeypatch, caplog, path, how):
    import torch._inductor

    break_it(monkeypatch, f"torch.{path}", how)
    torch.testing.assert_close(trained(compile=True), trained(), atol=0, rtol=0)
    assert caplog.text.count("goes on eagerly: covey cannot use the compiler of torch") == 1


def test_an_option_that_the_compiler_has_dropped_is_named():
    with pytest.raises(RuntimeError, match=r"cannot use the compiler.*no_such_option"):
        torch_internals.compile_module(torch.fx.symbolic_trace(torch.nn.ReLU()), [], {"no_such_option": 1})


def dotted_names(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            yield ast.unparse(node)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def test_no_other_module_uses_torchs_private_names():
    paths = {
        path.resolve()
        for name in ("actors", "learners", "cluster", "covey")
        for path in (ROOT / name).rglob("*.py")
    }
    users = {
        path.name for path in paths if any(map(PRIVATE.match, dotted_names(ast.parse(path.read_text()))))
    }
    assert users == {"torch_internals.py"}


def test_extend_loads_no_compiler_and_a_policy_needs_nothing_that_only_linux_has(tmp_path):
    script = f"""
import sys
import gymnasium, psutil, pyarrow.fs, torch
for name in ("fcntl", "resource", "grp", "pwd", "termios"):
    sys.modules[name] = None
import covey.extend
covey.load_policy({str(ROOT / "tests/fixtures/format-1/ppo")!r}).act([0, 0, 0, 0])
assert not {{"torch._inductor", "torch._dynamo", "ray"}} & sys.modules.keys()
"""
    process = launch("-c", script, cwd=ROOT)
    output = finish(process)
    assert process.returncode == 0, output


def test_the_quicker_call_does_what_torch_s_wrappers_do():
    def add(total, amount):
        total.add_(amount)
        return []

    tensors = [torch.zeros(2), torch.ones(2)]
    module = torch_internals.tracer(add, {})(*(tensor.clone() for tensor in tensors))
    for function in (add, torch_internals.compile_module(module, tensors, {"cpp.vec_isa_ok": True})):
        again = torch_internals.call_and_unwrap(function, tensors)
        again(tensors.copy())
    assert again.__module__ != torch_internals.__name__
    assert tensors[0].tolist() == [4, 4]
