"""How often judging errs, over many simulated runs whose true returns are known."""

import numpy as np
import pytest

from covey.cluster.planning.run_config import RunConfig
from covey.cluster.schedules.judging import EvaluationFailed, Judge, Training
from covey.cluster.workers.episodes import Episodes


def verdict_of(playing, draw):
    try:
        request = next(playing)
        while True:
            request = playing.send(Episodes(tuple(draw(request).tolist()), (1,) * request.episodes))
    except StopIteration as end:
        return end.value


def share_that_pass(chance, target, runs=100, candidates=50):
    generator = np.random.default_rng(0)

    def passes(judge):
        def draw(request):
            return (generator.random(request.episodes) < chance).astype(float)

        return any(verdict_of(judge.judge(steps, None), draw).passed for steps in range(candidates))

    return np.mean([passes(Judge(RunConfig(stop_at_return=target))) for _ in range(runs)])


@pytest.mark.parametrize(("chance", "target", "most"), [(0.5, 0.7, 0), (0.5, 0.55, 0.02), (0.9, 0.95, 0.08)])
def test_fifty_candidates_below_the_target_seldom_get_one_through(chance, target, most):
    assert share_that_pass(chance, target) <= most


@pytest.mark.parametrize(("chance", "target", "candidates"), [(1, 1, 1), (0.95, 0.7, 3), (0.8, 0.7, 20)])
def test_a_policy_above_the_target_passes_soon(chance, target, candidates):
    assert share_that_pass(chance, target, candidates=candidates) >= 0.95


@pytest.mark.parametrize(("gain", "least", "most"), [(0, 0, 0.03), (2, 0.95, 1)])
def test_sampling_is_chosen_for_a_clear_gain_and_not_by_luck(gain, least, most):
    generator, run = np.random.default_rng(0), RunConfig()

    def draw(request):
        return generator.normal(gain * request.stochastic, 1, request.episodes)

    verdicts = [verdict_of(Judge(run).judge(run.steps, None), draw) for _ in range(300)]
    assert least <= np.mean([verdict.stochastic for verdict in verdicts]) <= most


def test_sampling_is_tried_ever_more_seldom_where_training_is_simply_easier():
    judge, tried = Judge(RunConfig()), []
    for steps in range(1, 21):

        def draw(request, steps=steps):
            tried.extend([steps] * request.stochastic)
            return np.zeros(request.episodes)

        verdict_of(judge.judge(steps, Training(5.0, 10.0)), draw)
    assert tried == [1, 2, 4, 8, 16]


def test_the_last_policy_gets_other_seeds_after_a_failure():
    run = RunConfig(eval_stochastic=False)
    playing = Judge(run).judge(run.steps, None)
    streams = [next(playing).stream, *(playing.throw(EvaluationFailed()).stream for _ in range(2))]
    assert len(set(streams)) == 3
    with pytest.raises(EvaluationFailed):
        playing.throw(EvaluationFailed())
