"""Reading a Stable-Baselines3 model: its settings and its weights as covey's. Nothing in it is unpickled."""

import io
import json
import pickle
import re
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from gymnasium import spaces

from covey.actors.spaces import Spaces
from covey.actors.spaces.actions import Continuous
from covey.common.errors import ConfigError
from covey.common.state import Array, Columns

_ALGORITHMS = {
    "stable_baselines3.common.policies": "ppo",
    "stable_baselines3.dqn.policies": "dqn",
    "stable_baselines3.sac.policies": "sac",
}
_ACTIVATIONS = {"ReLU": "relu", "Tanh": "tanh", "ELU": "elu", "SiLU": "silu"}
_EXTRACTORS = ("FlattenExtractor", "NatureCNN", "CombinedExtractor")
_TOWERS = {
    "ppo": {
        "tower": ("pi_features_extractor", "mlp_extractor.policy_net"),
        "value_tower": ("vf_features_extractor", "mlp_extractor.value_net"),
    },
    "dqn": {"tower": ("q_net.features_extractor", "q_net.q_net")},
    "sac": {
        "tower": ("actor.features_extractor", "actor.latent_pi"),
        "critic": ("critic.features_extractor", "critic.qf0"),
    },
}
"""For each of covey's networks, the names of SB3's extractor and of the layers after it."""

Layer = tuple[Array, Array]
"""A weight and a bias."""


@dataclass(frozen=True)
class Statistics:
    """Of a `VecNormalize`. Each is a count, a mean and a variance."""

    observations: Mapping[str, tuple[Any, Any, Any]]
    """By the name of covey's part."""
    returns: tuple[Any, Any, Any] | None


@dataclass(frozen=True)
class Model:
    name: str
    algorithm: str
    data: Mapping[str, Any]
    tensors: Columns
    statistics: Statistics

    @classmethod
    def read(cls, content: bytes, name: str, vec_normalize: bytes | None = None) -> "Model":
        try:
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                data = json.loads(archive.read("data"))
                module = data["policy_class"]["__module__"]
                tensors = {
                    key: tensor.detach().numpy()
                    for file in {"policy.pth", *{"pytorch_variables.pth"}.intersection(archive.namelist())}
                    for key, tensor in torch.load(
                        io.BytesIO(archive.read(file)), "cpu", weights_only=True
                    ).items()
                }
        except (
            zipfile.BadZipFile,
            KeyError,
            TypeError,
            ValueError,
            RuntimeError,
            pickle.UnpicklingError,
        ) as error:
            raise ConfigError(
                f"{name} is no file that a Stable-Baselines3 model's save() wrote, or is damaged "
                f"({str(error).partition(chr(10))[0]})."
            ) from None
        statistics = Statistics({}, None) if vec_normalize is None else _statistics_in(vec_normalize)
        model = cls(name, _ALGORITHMS.get(module, ""), data, tensors, statistics)
        if not model.algorithm:
            raise model.refusal(f"its policy, of {module}", "Only PPO's, DQN's and SAC's own can be")
        return model

    def refusal(self, what: str, why: str) -> ConfigError:
        return ConfigError(
            f"{self.name} cannot be imported, because of {what}. {why}. A function that calls "
            "model.predict can still be evaluated or recorded, and a recording fitted."
        )

    def _layers(self, prefix: str) -> list[Layer]:
        """In the order in which they were built."""
        weights = [key for key in self.tensors if key.startswith(f"{prefix}.") and key.endswith(".weight")]
        return [(self.tensors[key], self.tensors[key.removesuffix("weight") + "bias"]) for key in weights]

    def _hidden(self, network: str) -> tuple[int, ...]:
        widths = [len(bias) for _, bias in self._layers(_TOWERS[self.algorithm][network][1])]
        return tuple(widths[:-1] if self.algorithm == "dqn" or network == "critic" else widths)

    def _class_in(self, option: str, default: str) -> str:
        """Beside each pickled entry, the file has its text."""
        text = self.data["policy_kwargs"].get(option)
        return (
            default
            if text is None
            else re.sub(r"^<class '(?:(?:torch|stable_baselines3)\.[\w.]*\.)?|'>$", "", str(text))
        )

    def settings(self) -> dict[str, Any]:
        """Those that the weights depend on."""
        options = self.data["policy_kwargs"]
        activation = self._class_in("activation_fn", "Tanh" if self.algorithm == "ppo" else "ReLU")
        if activation not in _ACTIVATIONS:
            raise self.refusal(f"activation_fn = {activation}", f"Covey has {', '.join(_ACTIVATIONS)}")
        if (extractor := self._class_in("features_extractor_class", _EXTRACTORS[0])) not in _EXTRACTORS:
            raise self.refusal(f"features_extractor_class = {extractor}", "Only the standard ones can be")
        if self.data.get("use_sde"):
            raise self.refusal("use_sde", "Covey has no state-dependent exploration")
        if str(options.get("normalize_images")) == "False":
            raise self.refusal("normalize_images = False", "Covey scales the pixels itself")
        hidden, *others = map(self._hidden, _TOWERS[self.algorithm])
        if set(others) - {hidden}:
            layers = f"a net_arch of {list(hidden)} for the actor and {list(others[0])} for the critic"
            raise self.refusal(layers, "In covey the two have the same layers")
        own: dict[str, Any] = {"dqn": {"dueling": False}, "sac": {"categorical": False}}.get(
            self.algorithm, {}
        )
        if "log_ent_coef" in self.tensors:
            own["initial_temperature"] = float(np.exp(self.tensors["log_ent_coef"]).item())
        return own | {
            "gamma": self.data["gamma"],
            "hidden": hidden,
            "activation": _ACTIVATIONS[activation],
            "layer_norm": False,
            "normalize_observations": bool(self.statistics.observations),
            "normalize_rewards": self.statistics.returns is not None,
            "observation_outliers": "clip",
            "any_observation_scale": False,
        }

    def weights(self, env: Spaces, fresh: Columns) -> Columns:
        """`fresh` has the weights of a new policy with the model's `settings`."""
        self._require_same_spaces(env)
        ours = dict(fresh)

        def put(name: str, layer: Layer) -> None:
            for key, tensor in zip((f"{name}.weight", f"{name}.bias"), layer, strict=True):
                if tensor.shape != fresh[key].shape:
                    raise self._misfit(env)
                ours[key] = tensor.astype(np.float32)

        heads: dict[str, Layer] = {}
        for network, (extractor, dense) in _TOWERS[self.algorithm].items():
            names = [key.removesuffix(".weight") for key in fresh if re.match(rf"{network}\..*weight$", key)]
            convolutions = self._layers(extractor) or self._layers("features_extractor")
            layers = [*_channels_last(convolutions), *self._layers(dense)]
            if self.algorithm != "sac" or network == "tower":
                names.append("head" if network == "tower" else "value_head")
                layers += [] if self.algorithm == "dqn" else [self._head(network, env)]
            if len(names) != len(layers):
                raise self._misfit(env)
            layers[len(convolutions)] = self._for_scaled_inputs(layers[len(convolutions)], env, convolutions)
            heads |= zip(names, layers, strict=True)
        for name, layer in heads.items():
            put(name, layer)
        if isinstance(actions := env.actions, Continuous) and self.algorithm == "ppo":
            ours["distribution.log_std"] = self.tensors["log_std"] - np.log(
                actions.reach.ravel(), dtype=np.float32
            )
        return ours | self._normalizers(env, fresh)

    def _head(self, network: str, env: Spaces) -> Layer:
        if self.algorithm == "sac":
            mean, spread = self._layers("actor.mu")[0], self._layers("actor.log_std")[0]
            return np.concatenate([mean[0], spread[0]]), np.concatenate([mean[1], spread[1]])
        weight, bias = self._layers("action_net" if network == "tower" else "value_net")[0]
        actions = env.actions
        if network != "tower" or len(bias) not in (actions.size, actions.width):
            return weight, bias
        if isinstance(actions, Continuous):  # SB3's PPO acts in the env's units, and covey's in [-1, 1].
            return weight / actions.reach.reshape(-1, 1), (
                bias - actions.middle.ravel()
            ) / actions.reach.ravel()
        if env.choices.has_bits:  # A bit has one logit there, and one for each of its values here.
            return (
                np.stack([0 * weight, weight], 1).reshape(-1, weight.shape[1]),
                np.stack([0 * bias, bias], 1).ravel(),
            )
        return weight, bias

    def _for_scaled_inputs(self, layer: Layer, env: Spaces, convolutions: list[Layer]) -> Layer:
        """Covey divides bytes by their bound unless it standardizes them. SB3 does so only for an image."""
        scales = [
            np.ones(len(convolutions[-1][1]))
            if part.channel_axes is not None and convolutions
            else np.full(
                np.prod(part.encoded_shape), 1.0 if name in self.statistics.observations else part.scale
            )
            for name, part in env.parts.items()
        ]
        weight, scale = layer[0].astype(np.float64), np.concatenate(scales)
        if weight.shape[1] < len(scale):
            raise self._misfit(env)
        weight[:, : len(scale)] /= scale
        return weight, layer[1]

    def _normalizers(self, env: Spaces, fresh: Columns) -> Columns:
        found = {"returns": (returns[0], 0.0, returns[2])} if (returns := self.statistics.returns) else {}
        for index, (name, part) in enumerate(env.parts.items()):
            moments, prefix = self.statistics.observations.get(name), f"encoders.{index}.normalizer"
            if (f"{prefix}.mean" in fresh) != (moments is not None) or (
                moments and moments[1].shape != part.shape
            ):
                raise self.refusal(
                    f"how its VecNormalize treats {name}",
                    "Covey standardizes each Box of this env but an image, or else none",
                )
            found |= {prefix: moments} if moments else {}
        return {
            f"{prefix}.{field}": np.array(value, np.float64)
            for prefix, moments in found.items()
            for field, value in zip(("samples", "mean", "variance"), moments, strict=True)
        }

    def _require_same_spaces(self, env: Spaces) -> None:
        """What the weights' shapes do not show: bounds, the order of a Dict, and which parts are images."""
        saved, space = self.data["action_space"], env.action_space
        entries = [key for key in ("n", "nvec", "low", "high") if hasattr(space, key)]
        is_same = all(_numbers_in(saved.get(key)) == _numbers_in(getattr(space, key)) for key in entries)
        if not (is_same and f".{type(space).__name__}'" in saved[":type:"]):
            described = ", ".join(
                f"{key} = {saved[key]}" for key in ("n", "nvec", "low", "high") if key in saved
            )
            raise ConfigError(
                f"{self.name} acts in a space with {described}, and the env in {space}. Give the env, "
                "env arguments and wrappers that it was trained with."
            )
        if np.any(getattr(space, "start", 0)):
            raise self.refusal(
                f"the start of {space}", "SB3 counts its actions from 0 whatever the space says"
            )
        seen = self.data["observation_space"]
        text = (
            f"Box({seen.get('low_repr')}, {seen.get('high_repr')}, {seen.get('_shape')}, {seen.get('dtype')})"
        )
        has_image = re.search(r"Box\(0, 255, .\d+, \d+, \d+., uint8\)", str(seen.get("spaces", text)))
        if has_image and not any(tensor.ndim == 4 for tensor in self.tensors.values()):
            raise self.refusal("its MlpPolicy on an image", "SB3 reorders and scales the pixels for it")
        if isinstance(observed := env.observation_space, spaces.Dict):
            text = str(self.data["observation_space"].get("spaces"))
            places = [text.find(repr(key)) for key in observed.spaces]
            if -1 in places or places != sorted(places):
                raise self._misfit(env)

    def _misfit(self, env: Spaces) -> ConfigError:
        saved = self.data["observation_space"]
        return ConfigError(
            f"The layers of {self.name} do not fit the env. It was trained on observations of "
            f"{saved.get('spaces') or saved.get('n') or saved.get('_shape')}, and the env has "
            f"{env.observation_space} and acts in {env.action_space}. Give the env, env arguments and "
            "wrappers that it was trained with: FrameStackObservation with padding_type='zero' for a "
            "VecFrameStack, and FlattenObservation for an MlpPolicy on a grid. A CNN has to be NatureCNN "
            "with 512 features, on 64 to 128 pixels."
        )


def _numbers_in(value: Any) -> list[str]:
    """As the file has them, in text."""
    return re.findall(r"[^][(),\s]+", str(value))


def _channels_last(layers: list[Layer]) -> list[Layer]:
    """The dense layer after the convolutions, for features in covey's order."""
    reordered = list(layers)
    for index in range(1, len(layers)):
        (before, _), (weight, bias) = layers[index - 1 : index + 1]
        if before.ndim == 4 and weight.ndim == 2:
            by_place = weight.reshape(len(weight), len(before), -1).transpose(0, 2, 1)
            reordered[index] = by_place.reshape(weight.shape), bias
    return reordered


class _Plain:
    """Stands in for SB3's classes, so that it need not be installed."""


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return _Plain if module.startswith("stable_baselines3.") else super().find_class(module, name)


def _statistics_in(content: bytes) -> Statistics:
    """It runs whatever code the pickle names."""
    try:
        saved = _Unpickler(io.BytesIO(content)).load()
        running = saved.obs_rms if saved.norm_obs else {}
    except (pickle.UnpicklingError, AttributeError, EOFError, ImportError, ValueError) as error:
        raise ConfigError(f"vec_normalize is no file that VecNormalize.save() wrote ({error}).") from None
    if running and (saved.clip_obs, saved.epsilon) != (10, 1e-8):
        raise ConfigError(
            f"The VecNormalize cannot be imported, because of clip_obs = {saved.clip_obs} and epsilon = "
            f"{saved.epsilon}. Covey has its defaults, 10 and 1e-8."
        )
    named = (
        {f"observation.{key}": one for key, one in running.items()}
        if isinstance(running, dict)
        else {"observation": running}
    )
    moments = {name: (one.count, one.mean, one.var) for name, one in {**named, "": saved.ret_rms}.items()}
    returns = moments.pop("")
    return Statistics(moments, returns if saved.norm_reward else None)
