"""Which of the user's modules travel to a worker, shown in processes of their own."""

from tests.helpers import finish, launch

FILES = {
    "env.py": """
import eager
def names():
    import os, late as _late
    from package.inner import deep
    from spaced import part
    return [eager.NAME, _late.NAME, deep.NAME, part.NAME]
def fail():
    raise KeyError("as the driver read it")
""",
    "eager.py": "import spaced.part\nNAME = 'eager'",
    "late.py": "NAME = 'late'",
    "package/__init__.py": "",
    "package/inner/__init__.py": "",
    "package/inner/deep.py": "from ..sibling import NAME",
    "package/sibling.py": "NAME = 'deep'",
    "spaced/part.py": "NAME = 'part'",
    "unrelated.py": "",
}
DRIVER = """
import pathlib, pickle
from covey.common import references
from covey.cluster.hosting.user_code import UserCode
references.load("env.py:names")
pathlib.Path("../code").write_bytes(pickle.dumps(UserCode()))
"""
WORKER = """
import importlib.util, pathlib, pickle, traceback
from covey.common import references
pickle.loads(pathlib.Path("code").read_bytes()).install()
print(*references.load("env.py:names")(), importlib.util.find_spec("unrelated"))
try:
    references.load("env.py:fail")()
except KeyError:
    traceback.print_exc()
"""


def test_a_worker_imports_what_the_driver_read_and_not_what_its_node_has(tmp_path):
    project = tmp_path / "project"
    for name, text in FILES.items():
        (project / name).parent.mkdir(parents=True, exist_ok=True)
        (project / name).write_text(text)
    assert finish(launch("-c", DRIVER, cwd=project)) == ""
    project.rename(tmp_path / "hidden")
    (tmp_path / "eager.py").write_text("NAME = 'stale'")
    output = finish(launch("-c", WORKER, cwd=tmp_path))
    assert "eager late deep part None" in output
    assert 'raise KeyError("as the driver read it")' in output
