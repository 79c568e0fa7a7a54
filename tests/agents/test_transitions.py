"""What is stored for each agent, against what the env itself wrote down."""

from contextlib import closing

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import covey
from covey.actors.collect.envs import collect
from covey.actors.envs.agents.roster import Seating
from covey.actors.envs.batch import EnvRecipe
from covey.actors.envs.probe import probe
from covey.actors.envs.resumable import ResumableBatch
from covey.actors.envs.source import EnvSource
from covey.actors.noise import NormalNoise
from covey.actors.player import Player
from covey.common.state import decode, encode
from covey.learners.adders import NStepAdder
from tests.agents.games import DIARY, SPREAD, TICTACTOE, Crowd, Faulty, Turns


def recipe_of(env, seating=None, **args):
    source = EnvSource.find(env, args)
    found = probe(source, seating=seating)
    return EnvRecipe(source, found.spaces, roster=found.roster)


def stored_transitions(envs, spaces, lengths):
    """As a replay gets them: by observation, the action, reward, next observation and discount."""
    player = Player(covey.DQN(hidden=[4]).policy(spaces), NormalNoise(0))
    adder, frames, stored = NStepAdder(np.arange(envs.count), 1, 0.5), {}, {}
    for length in lengths:
        rollout = collect(envs, player, np.ones((length, envs.count)))
        push = adder.add(rollout)
        sent = iter(push.frames.columns["observation"].tolist())
        for stream, first, count in zip(
            push.frames.streams, push.frames.first, push.frames.counts, strict=True
        ):
            frames |= {(stream, first + number): tuple(next(sent)) for number in range(count)}
        names = ("stream", "frame", "next_frame", "action", "reward", "discount")
        assert len(push.items["stream"]) == rollout.steps
        for stream, frame, after, action, reward, discount in zip(*map(push.items.get, names), strict=True):
            assert frames[stream, frame] not in stored
            stored[frames[stream, frame]] = (action, reward, frames[stream, after], discount)
    return stored


@given(
    kind=st.sampled_from([Crowd, Turns]),
    agents=st.integers(2, 4),
    seating=st.sampled_from(
        [Seating(), Seating(has_opponent=True), Seating(["agent_1"]), Seating(["agent_0", "agent_1"])]
    ),
    games=st.integers(1, 3),
    lengths=st.lists(st.integers(1, 12), min_size=2, max_size=4),
    seed=st.integers(0, 1_000),
)
def test_stored_transitions_are_those_that_the_env_wrote_down(kind, agents, seating, games, lengths, seed):
    recipe = recipe_of(kind, seating, agents=agents, keeps_diary=True)
    DIARY.clear()
    with closing(ResumableBatch(recipe, games * recipe.team_size, seed, "actor 0", tolerant=False)) as envs:
        envs.start()
        stored = stored_transitions(envs, recipe.spaces, lengths)
        shown = {tuple(seen[:2]): seen[2] for seen in envs.inputs["observation"].tolist()}
    learning = {(episode, seat) for episode, seat, _ in stored}
    if recipe.team_size > 1:
        assert learning == {key[:2] for key in DIARY if key[1] in recipe.roster.learners}
    else:
        assert len(learning) == len(dict(learning)) and {*dict(learning).values()} <= {
            *recipe.roster.learners
        }
    expected = {
        # An agent that is still waiting for its next turn is shown that turn's observation.
        key: (action, reward, (*key[:2], clock or shown[key[:2]]), 0 if ending == "terminated" else 0.5)
        for key, (action, reward, clock, ending) in DIARY.items()
        if key[:2] in learning
    }
    assert stored == expected and len(stored) >= games * sum(lengths)


def test_the_scripted_turns_have_every_case():
    recipe = recipe_of(Turns, keeps_diary=True)
    DIARY.clear()
    with closing(ResumableBatch(recipe, 4, 0, "actor 0")) as envs:
        envs.start()
        stored = stored_transitions(envs, recipe.spaces, [40])
    gaps = {after[2] - seen[2] for seen, (_, _, after, _) in stored.items()}
    assert {1, 2, 3} <= gaps and {seat for _, seat, _ in stored} == {0, 1, 2}
    assert {entry[3] for entry in DIARY.values()} == {None, "terminated", "truncated"}


@pytest.mark.parametrize(
    ("env", "seating"),
    [
        (Crowd, Seating(["agent_0", "agent_2"], with_state=True)),
        (Turns, Seating(agent_id=True)),
        (TICTACTOE, None),
        ("classic/connect_four-v3", None),
        (SPREAD, Seating(with_state=True)),
        ("mpe2.simple_tag_v4:env", Seating(["agent"])),
    ],
)
def test_restored_games_go_on_as_the_originals_do(env, seating):
    recipe, generator = recipe_of(env, seating), np.random.default_rng(0)
    original = ResumableBatch(recipe, 3 * recipe.team_size, 5, "actor 0", tolerant=False)
    assert original.start() == []
    for length in (2, 11, 17):
        twin = ResumableBatch(recipe, original.count, 5, "actor 0", tolerant=False)
        assert twin.set_state(decode(encode(original.get_state()), "a test")) == []
        for _ in range(length):
            actions = original.random_actions(generator)
            one, other = original.step(actions), twin.step(actions)
            np.testing.assert_equal(
                (one.inputs, one.reward, one.valid), (other.inputs, other.reward, other.valid)
            )
        original = twin


def _vanish(env, *dicts):
    env.agents.remove("agent_1")


def _pay_after_leaving(env, observations, rewards, terminations, *rest):
    terminations["agent_1"] = True
    env.agents.remove("agent_1")
    step = env.step
    env.step = lambda actions: (lambda seen, paid, *more: (seen, paid | {"agent_1": 2}, *more))(
        *step(actions)
    )


@pytest.mark.parametrize("seating", [Seating(), Seating(["agent_0"])], ids=["learning", "opponent"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda env, seen, *rest: seen.pop("agent_1"),
            "step 3 .*'agent_1' acted, but is missing from the obs",
        ),
        (
            lambda env, seen, paid, *rest: paid.pop("agent_1"),
            "step 3 .*'agent_1' .* missing from the rewards",
        ),
        (lambda env, seen, paid, *rest: paid.update(ghost=1), "step 3 .*reward for 'ghost', who is not in"),
        (lambda env, seen, paid, *rest: paid.update(agent_1=np.nan), "step 3 .*reward of 'agent_1' is nan"),
        (
            lambda env, *dicts: dicts[4].update(agent_1={"action_mask": [0] * 4}),
            "step 3 .*'agent_1'.*no legal",
        ),
        (lambda env, *dicts: env.agents.append("ghost"), "step 3 .*env.agents has 'ghost'"),
        (_vanish, "step 3 .*'agent_1' is gone from env.agents"),
        (_pay_after_leaving, "step 4 .*reward of 2 for 'agent_1', whose episode has ended"),
    ],
)
def test_a_broken_rule_names_the_agent_and_the_step(seating, change, message):
    recipe = recipe_of(lambda: Faulty(change), seating)
    envs = ResumableBatch(recipe, 2, 0, "actor 0")
    envs.start()
    with pytest.raises(covey.EnvError, match=f"env 0 of actor 0, at {message}"):
        stored_transitions(envs, recipe.spaces, [6])


class Hoarding(Turns):
    def step(self, action):
        agent, before = self.agent_selection, dict(self._cumulative_rewards)
        super().step(action)
        if action is not None:
            self._cumulative_rewards[agent] += before[agent]


def test_rewards_that_last_would_pay_twice_are_refused():
    with pytest.raises(covey.EnvError, match=r"last\(\) gives 'agent_.' a reward of .* set its _cumulative"):
        recipe = recipe_of(Hoarding)
        envs = ResumableBatch(recipe, 2, 0, "actor 0")
        envs.start()
        stored_transitions(envs, recipe.spaces, [30])


def test_an_env_that_raises_is_rebuilt_and_only_its_own_agents_lose_a_step():
    def explode(env, *dicts):
        if env.number % 2:
            raise RuntimeError("boom")

    recipe = recipe_of(lambda: Faulty(explode))
    envs = ResumableBatch(recipe, 8, 0, "actor 0")
    envs.start()
    doomed = envs.inputs["observation"][:, 0] % 2 == 1
    steps = envs.run(4, lambda seen: seen["action_mask"].argmax(1))
    assert 0 < len(envs.crashes) == doomed.sum() / 2 < 4
    assert steps.valid.tolist() == [[True] * 8, [True] * 8, (~doomed).tolist(), [True] * 8]
