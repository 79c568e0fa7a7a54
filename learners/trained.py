"""A trained policy as users hold it: one observation in, one action out."""

import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from covey.actors.envs.adapters.masks import INFO, METHOD, gymnasium_form, mask_path
from covey.actors.envs.agents.roster import SELF, with_id
from covey.actors.envs.arrays import on_host
from covey.actors.noise import NormalNoise
from covey.actors.opponents import Contestant
from covey.actors.player import Player
from covey.actors.rivals import Chooser, Rivals, ScriptedContestant
from covey.actors.scripted import Scripted
from covey.actors.spaces import Spaces
from covey.actors.spaces.actions import MASK, row_of
from covey.actors.spaces.nesting import Path, dotted, value_at
from covey.actors.spaces.observations import BadValue, Part
from covey.common.errors import CheckpointError, ConfigError
from covey.common.seeding import Globals
from covey.common.state import Array, Columns, require_like
from covey.learners.algorithm import Algorithm, encoded_for
from covey.learners.memory import cell_of
from covey.learners.playing import PolicyPlayer
from covey.learners.policy_file import PolicyFile, weights_sha256
from covey.learners.registry import find_algorithm
from covey.learners.team.settings import Member, Team


class TrainedPolicy:
    """Made by `covey.load_policy`. It runs on the CPU, and needs no Ray."""

    def __init__(
        self,
        file: PolicyFile,
        where: str,
        network: Any = None,
        algorithm: Any = None,
        seed: int = 0,
        memory: Any = None,
    ) -> None:
        described = file.description
        given = {"network": network, "memory": memory}
        settings = described.settings | {name: value for name, value in given.items() if value is not None}
        try:
            spaces = Spaces.from_json(described.spaces)
        except (KeyError, TypeError, ValueError) as error:
            raise CheckpointError(f"In {where}, the field 'spaces' cannot be read: {error!r}.") from None
        with Globals(0).active():
            built = algorithm if isinstance(algorithm, Team) else _algorithm_of(file, algorithm, settings)
            self._module = built.policy(encoded_for(built, spaces)).eval()
        require_like(file.weights, self._module.get_weights(), where)
        self._module.set_weights(file.weights)
        self._file, self._where, self._seed = file, where, seed
        self._team = built if isinstance(built, Team) else None
        self._rest: PolicyFile | None = None
        """The file with several policies that this one was taken from."""
        self._is_trusted = False
        """Whether the user has vouched for all the code that it names, such as its env."""
        origin = described.action_mask_from
        self._mask_path = (
            None
            if self._team or origin.startswith((INFO, METHOD))
            else mask_path(spaces.observation_space, origin)
        )
        self._player = Player(self._module, NormalNoise(seed))
        self.observation_space, self.action_space = spaces.observation_space, spaces.action_space
        self.steps = described.steps
        """How many env steps it was trained for."""
        self.stochastic = described.stochastic
        """Whether it samples its actions unless told otherwise."""

    @property
    def weights_sha256(self) -> str:
        return weights_sha256(self._file.weights)

    @functools.cached_property
    def policies(self) -> dict[str, "TrainedPolicy"]:
        """If the run trained several, each by its name. Only those can act."""
        policies = {}
        for member in self._team.members if self._team else ():
            own, file = member.algorithm, self._file.member(member.name, own_best=False)
            policy = TrainedPolicy(file, self._where, own.network, type(own), self._seed, cell_of(own))
            policy._rest, policy._is_trusted, policies[member.name] = self._file, self._is_trusted, policy
        return policies

    def _require_one(self, what: str) -> None:
        if names := list(self._file.description.policies):
            raise ConfigError(
                f"{what} needs one policy, and the run has {' and '.join(names)}. Pick one, as with --policy "
                f"{names[0]}, policy_name='{names[0]}' or policy.policies['{names[0]}']."
            )

    @property
    def agents(self) -> tuple[str, ...]:
        """The names of its env's agents, if that has several."""
        return tuple(self._file.description.agents)

    def observation_of(self, agent: Any, observation: Any) -> Any:
        """What the policy takes for that agent's observation: with the `agent_id`, if it was trained so."""
        if str(agent) not in self.agents:
            raise ConfigError(
                f"There is no agent '{agent}'. The policy's env has {list(self.agents) or 'one'}."
            )
        is_told = self._file.description.agent_id
        return with_id(observation, self.agents.index(str(agent))) if is_told else observation

    def player(self, envs: int | None = None) -> PolicyPlayer:
        """What plays episodes one step after another, as a policy with memory needs.

        With `envs`, it takes and gives batches of that many.
        """
        self._require_one("A player")
        return PolicyPlayer(self, envs)

    def _require_no_memory(self, method: str) -> None:
        self._require_one(method)
        if self._player.has_memory:
            raise ConfigError(
                f"This policy has memory, which {method} cannot keep. Make `player = policy.player()`, "
                f"and call its {method.removesuffix('_batch')} at each step and its reset after each episode."
            )

    def act(
        self, observation: Any, mask: Any = None, *, greedy: bool | None = None, epsilon: float = 0.05
    ) -> Any:
        """An action of the env's own space, and a legal one if `mask` is `info["action_mask"]`.

        With `greedy=False`, PPO and SAC sample their actions, and DQN acts at random with chance `epsilon`.
        By default it is greedy, unless the policy is `stochastic`.
        """
        self._require_no_memory("act")
        actions, chosen = (
            self._module.spaces.actions,
            self._act(self._inputs(observation, mask), greedy, epsilon),
        )
        return actions.unpack(actions.pack(chosen))[0]

    def act_batch(
        self, observations: Any, masks: Any = None, *, greedy: bool | None = None, epsilon: float = 0.05
    ) -> Any:
        """As `act`, for many envs in one pass. The actions are batched as a vector env takes them.

        `observations` and `masks` are each batched as a vector env gives them, or are a list.
        """
        self._require_no_memory("act_batch")
        chosen = self._act(self._batch_inputs(observations, masks), greedy, epsilon)
        return self._module.spaces.actions.decode(chosen)

    def _act(self, inputs: Columns, greedy: bool | None, epsilon: float) -> Array:
        rows = len(next(iter(inputs.values())))
        return self._player.act(inputs, self._noise(rows, greedy, epsilon)).action

    def _noise(self, rows: int, greedy: bool | None, epsilon: float) -> Array | None:
        samples = self.stochastic if greedy is None else not greedy
        return self._player.draw_noise(np.full(rows, float(epsilon))) if samples else None

    def value(self, observation: Any, mask: Any = None) -> float:
        """The expected discounted return, in the env's units: V for PPO, and else the greedy action's Q.

        If the run had `clip_rewards`, it is the return of the clipped rewards.
        """
        self._require_no_memory("value")
        inputs = self._inputs(observation, mask, for_value=True)
        return float(self._player.value(inputs).item()) * self._module.reward_scale()

    def _parts(self, for_value: bool) -> dict[str, Part]:
        return self._module.value_parts if for_value else self._module.spaces.policy_parts

    def _inputs(self, observation: Any, mask: Any, for_value: bool = False) -> Columns:
        spaces, (observation, mask) = self._module.spaces, on_host((observation, mask))
        try:
            inputs = spaces.empty(1)
            for name, part in self._parts(for_value).items():
                inputs[name][0] = part.read(observation)
            if mask is None and self._mask_path is not None:
                mask = _mask_in(observation, self._mask_path)
            return self._with_masks(inputs, None if mask is None else [mask])
        except BadValue as bad:
            is_told = self._file.description.agent_id
            form = "policy.observation_of(agent, observation) gives" if is_told else "the env returns"
            raise ConfigError(
                f"The {bad}. Give one observation, as {form} it. act_batch takes several."
            ) from None

    def _batch_inputs(self, observations: Any, masks: Any, for_value: bool = False) -> Columns:
        spaces, parts, is_list = self._module.spaces, self._parts(for_value), isinstance(observations, list)
        observations, masks = on_host((observations, masks))
        try:
            rows = len(observations) if is_list else _rows(next(iter(parts.values())), observations)
            if not rows:
                raise BadValue("batch", "is empty")
            inputs = spaces.empty(rows)
            for name, part in parts.items():
                inputs[name][:] = (
                    list(map(part.read, observations)) if is_list else part.read(observations, (rows,))
                )
            if masks is None and (path := self._mask_path) is not None:
                masks = (
                    [_mask_in(one, path) for one in observations] if is_list else _mask_in(observations, path)
                )
            if masks is not None:
                if not isinstance(masks, Mapping | tuple) and (np.isscalar(masks) or len(masks) != rows):
                    raise BadValue("masks", f"must be one for each of the {rows} observations")
                masks = [row_of(masks, row) for row in range(rows)]
            return self._with_masks(inputs, masks)
        except BadValue as bad:
            where = "The" if bad.row is None else f"In row {bad.row}, the"
            raise ConfigError(f"{where} {bad}. Give a vector env's batch, or a list.") from None

    def _with_masks(self, inputs: Columns, masks: list[Any] | None) -> Columns:
        spaces = self._module.spaces
        if masks is not None:
            choices = spaces.choices
            if self._file.description.action_mask_from == METHOD:
                masks = [gymnasium_form(mask, spaces.action_space) for mask in masks]
            inputs[MASK] = np.array([choices.read_mask(mask) for mask in masks])
        elif spaces.masked:
            is_method = self._file.description.action_mask_from == METHOD
            origin = "env.action_masks()" if is_method else "info['action_mask']"
            warnings.warn(
                f"This policy was trained with action masks. Without mask={origin}, every action counts as "
                "legal.",
                stacklevel=4,
            )
        spaces.check(inputs)
        return inputs


def _algorithm_of(file: PolicyFile, algorithm: Any, settings: Mapping[str, Any]) -> Algorithm:
    described, members = file.description, []
    if not described.policies:
        return find_algorithm(algorithm or described.algorithm).checked_alone(settings)
    if algorithm or settings.keys() != {"policy"}:
        raise ConfigError("network, algorithm and memory are those of one policy. Pick it by its name too.")
    for name, agents in file.agents_by_policy.items():
        own = file.member(name)
        built = _algorithm_of(own, None, own.description.settings)
        members.append(Member(name, built, tuple(agents), described.policies[name].masked))
    return Team(members=tuple(members))


def _mask_in(observation: Any, path: Path) -> Any:
    try:
        return value_at(observation, path)
    except (KeyError, IndexError):  # It is among the critic's entries.
        raise BadValue(dotted("observation", path), "is missing, which holds the action mask") from None


def _rows(part: Part, observations: Any) -> int:
    try:
        return len(part.within(observations))
    except (KeyError, IndexError, TypeError):
        raise BadValue(part.name, "is missing, or is no batch") from None


def contestant_of(policy: PolicyFile | TrainedPolicy | Scripted) -> Chooser:
    """A trained opponent samples, or all its games against a greedy policy would be alike."""
    if isinstance(policy, Scripted):
        return ScriptedContestant(policy)
    trained = TrainedPolicy(policy, "the opponent") if isinstance(policy, PolicyFile) else policy
    return Contestant(trained._module, trained._file.description.agent_id)


def rivals_of(
    names: Mapping[int, Sequence[str]], members: Mapping[str, Any], own: Chooser | None = None
) -> Rivals:
    """`own` plays where a league names the policy itself."""
    players = {name: contestant_of(member) for name, member in members.items()}
    return Rivals(names, players | ({SELF: own} if own else {}))
