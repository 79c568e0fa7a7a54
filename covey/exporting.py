"""Taking a policy out of covey: as a file, or as an RLlib module."""

from __future__ import annotations

import json
import os
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from covey.actors.envs.arguments import without_secrets
from covey.api import as_trained
from covey.cluster.rundir.manifest import BEST, POLICY
from covey.cluster.rundir.reading import STATUS
from covey.cluster.rundir.storage import Storage, open_folder_of, path_of
from covey.common import references
from covey.common.errors import ConfigError, require_extra
from covey.common.locations import Location, split_query
from covey.common.seeding import Globals, derive_generator
from covey.learners.algorithm import Algorithm
from covey.learners.registry import algorithm_name, find_algorithm

if TYPE_CHECKING:
    from covey.cluster.rllib import PolicyModule
    from covey.learners.trained import TrainedPolicy


def export(
    policy: TrainedPolicy | Location,
    path: Location,
    *,
    checkpoint: str | int = "final",
    policy_name: str | None = None,
    stochastic: bool | None = None,
    network: Any = None,
    algorithm: type[Algorithm] | str | None = None,
    memory: Any = None,
    trust: bool = False,
) -> None:
    """Write a policy, or that of a run or policy file, to `path`: whole, or not at all.

    Args:
        path: A `.onnx` file, which is checked against the policy first, or a `.safetensors` file.
        checkpoint: As for `load_policy`, and so are `policy_name` and the last four.
        stochastic: Add the ONNX input `epsilon`, of standard normal noise, by which the policy samples. By
            default it is added if the policy is `stochastic`, and a `covey.serve.Inferer` then fills it.
    """
    storage, name = _destination(path)
    is_onnx = name.endswith(".onnx")
    if is_onnx:
        require_extra("Export to ONNX", "onnx", "onnx", "onnxscript", "onnxruntime")
    elif stochastic:
        raise ConfigError("stochastic has no effect on a .safetensors file, which can sample. Leave it out.")
    own = {"network": network, "algorithm": algorithm, "memory": memory}
    code = {name: value for name, value in own.items() if value is not None}
    trained = as_trained(policy, trust, checkpoint, policy_name, **code)
    if is_onnx:
        trained._require_one("An ONNX file")
        data = _as_onnx(trained, stochastic)
    else:
        data = _as_safetensors(trained, code, is_greedy=stochastic is False)
    try:
        storage.write(name, data)
    except OSError as error:
        raise ConfigError(f"Cannot write {path_of(storage, name)}: {error.strerror or error}.") from None


def to_rllib(policy: TrainedPolicy | Location, *, trust: bool = False) -> PolicyModule:
    """The policy as an RLlib `RLModule` that acts. Its `configure` puts it into an `AlgorithmConfig`."""
    # Ray holds RLlib's code whatever the extras, so it is RLlib's own needs that tell.
    require_extra("to_rllib", "rllib", "tree", "lz4", "ormsgpack", "scipy", "pandas")
    trained = as_trained(policy, trust=trust)
    trained._require_one("RLlib")
    if trained._player.has_memory:
        raise ConfigError("to_rllib does not work with memory. Use policy.player(), or export it to ONNX.")
    from covey.cluster.rllib import wrap

    return wrap(trained._module, trained.stochastic)


def _destination(path: Location) -> tuple[Storage, str]:
    name = os.path.basename(split_query(path)[0])
    if not name.endswith((".onnx", ".safetensors")):
        raise ConfigError(f"The file to write must end in .onnx or .safetensors, and '{name}' does not.")
    storage, _ = open_folder_of(path)
    if name in (POLICY, BEST) and storage.exists(STATUS):
        raise ConfigError(f"{path_of(storage, name)} is a run's own file. Choose another name or folder.")
    return storage, name


def _as_safetensors(trained: TrainedPolicy, code: dict[str, Any], is_greedy: bool) -> bytes:
    """References that had to be given are written into the file, so that it loads without them."""
    described = trained._file.description
    named = {name: references.refer(value) for name, value in code.items() if name != "algorithm"}
    changes = without_secrets(described.model_dump(exclude={"policies"})) | {
        "settings": described.settings | named
    }
    if is_greedy:
        changes |= {"stochastic": False, "eval_stochastic": False}
    if "algorithm" in code:
        changes["algorithm"] = algorithm_name(find_algorithm(code["algorithm"]))
    return replace(trained._file, description=described.model_copy(update=changes)).to_bytes()


def _as_onnx(trained: TrainedPolicy, stochastic: bool | None) -> bytes:
    from covey.actors.serving.graph import PolicyGraph
    from covey.actors.serving.model import SAMPLES_KEY, SPACES_KEY
    from covey.actors.serving.onnx_model import OnnxModel
    from covey.actors.serving.self_check import require_agreement, trial_inputs
    from covey.actors.serving.tracing import to_onnx

    is_unasked = stochastic is None and trained.stochastic
    graph, generator = PolicyGraph(trained._module, stochastic or is_unasked), derive_generator(0, "export")
    # The env's and the network's references stay out, since they can be paths.
    metadata = {
        SPACES_KEY: json.dumps(graph.policy.spaces.to_json()),
        "covey.steps": str(trained.steps),
        "covey.weights_sha256": trained.weights_sha256,
        **({SAMPLES_KEY: "true"} if is_unasked else {}),
    }
    with Globals(0).active():
        data = to_onnx(graph, trial_inputs(graph, 3, generator), metadata)
        require_agreement(OnnxModel(data), graph, generator)
    return data
