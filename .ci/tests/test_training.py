"""train's use of seeds and random generators."""

import hashlib
import random
from collections import Counter
from itertools import product

import pytest

from helpers import make_stub_env
from tdref import World, cliff_world, frozen_lake, policy_weights, train
from test_tdref import (
    METHODS,
    RecordingWorld,
    is_within_binomial_tolerance,
    make_single_state_world,
    sample_lake_lengths,
    train_with_defaults,
)


def test_train_preserves_global_random_state():
    before = random.getstate()
    sample_lake_lengths(seed=0)
    sample_lake_lengths(seed=None)
    assert random.getstate() == before


@pytest.mark.parametrize("seed, seeded_reset_count", [(None, 0), (0, 1)])
def test_train_reseeds_env_only_if_seeded(seed, seeded_reset_count):
    env = make_stub_env()
    reset_arguments = []

    def reset(**arguments):
        reset_arguments.append(arguments)
        return 0, {}

    env.reset = reset
    train_with_defaults(env, episodes=3, seed=seed, q=[[0]])
    assert sum("seed" in arguments for arguments in reset_arguments) == seeded_reset_count


def test_seeded_runs_match_release():
    bandit = make_single_state_world(*[(0.7, False)] * 6, (0, True))
    runs = [
        train(world, method, episodes=200, alpha=0.3, gamma=0.9, epsilon=0.2, seed=1)
        for world in (cliff_world(), frozen_lake(slippery=True), bandit)
        for method in METHODS
    ]
    assert hashlib.sha256(repr(runs).encode()).hexdigest()[:16] == "f241af4f0f2753f9"


def make_bernoulli_bandit():
    """Each of two actions terminates, with reward 0 or 1 equally likely."""
    return World([[[(0.5, 0, 0, True), (0.5, 0, 1, True)]] * 2], 0)


def test_agent_and_env_samples_are_independent():
    counts = Counter()
    for seed in range(800):
        world = RecordingWorld(make_bernoulli_bandit())
        train(world, "sarsa", episodes=2, alpha=0, gamma=1, epsilon=0.5, seed=seed, q=[[1, 0]])
        [(_, action, first_reward, _)], [(_, _, second_reward, _)] = world.episodes
        counts[action, first_reward, second_reward] += 1
    weights = policy_weights([1, 0], epsilon=0.5)
    for action, first_reward, second_reward in product((0, 1), repeat=3):
        observed = counts[action, first_reward, second_reward]
        assert is_within_binomial_tolerance(weights[action] / 4, observed, 800)


def test_env_samples_differ_between_seeds():
    runs = [
        train_with_defaults(make_bernoulli_bandit(), episodes=50, seed=seed) for seed in range(100)
    ]
    assert len({tuple(run.returns) for run in runs}) == 100
