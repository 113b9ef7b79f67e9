"""World, its spaces, and the two grids."""

import os
import pickle
import random
from collections import Counter
from copy import deepcopy
from itertools import product
from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import (
    TERMINATING_OUTCOMES,
    import_gymnasium,
    parametrize_cases,
    run_python,
    skip_under_mutmut,
)
from tdref import World, cliff_world, evaluate, frozen_lake, solve, train
from test_tdref import approx, is_within_binomial_tolerance, seeds, train_with_defaults, values


@given(st.lists(st.integers(0, 3), min_size=1, max_size=4).filter(any), seeds)
def test_outcome_frequencies_match_probabilities(weights, seed):
    probabilities = {
        reward: weight / sum(weights) for reward, weight in enumerate(weights, start=1)
    }
    outcomes = [(probability, 0, reward, False) for reward, probability in probabilities.items()]
    world = World([[outcomes]], 0)
    world.reset(seed=seed)
    counts = Counter(world.step(0)[1] for _ in range(2000))
    for reward, probability in probabilities.items():
        assert is_within_binomial_tolerance(probability, counts[reward], 2000)


@given(st.integers(1, 9))
def test_rounded_probabilities_are_normalized(outcome_count):
    world = World([[[(round(1 / outcome_count, 7), 0, 1, True)] * outcome_count]], 0)
    assert solve(world, gamma=1) == [[approx(1)]]


def sample_all_generators(seed):
    """Sample a World, two spaces and a Random with one seed: 2 * 4 * 2 * 2 = 32 combinations."""
    world = World([[[(0.5, 0, -1, False), (0.5, 0, 1, False)]]], 0)
    world.reset(seed=seed)
    lake = frozen_lake("SG", slippery=True)
    lake.action_space.seed(seed)
    lake.observation_space.seed(seed)
    rng = random.Random(seed)
    return [
        (
            world.step(0)[1],
            lake.action_space.sample(),
            lake.observation_space.sample(),
            rng.random() < 0.5,
        )
        for _ in range(3200)
    ]


@given(seeds)
@settings(max_examples=5)
def test_seed_determines_world_and_spaces(seed):
    assert sample_all_generators(seed) == sample_all_generators(seed)


@given(seeds)
@settings(max_examples=5)
def test_generators_with_one_seed_are_independent(seed):
    for observed in Counter(sample_all_generators(seed)).values():
        assert is_within_binomial_tolerance(1 / 32, observed, 3200)


def test_seeded_samples_match_release():
    cliff = cliff_world()
    cliff.observation_space.seed(1)
    cliff.action_space.seed(1)
    assert [cliff.observation_space.sample() for _ in range(8)] == [14, 20, 31, 13, 38, 5, 30, 8]
    assert [cliff.action_space.sample() for _ in range(8)] == [0, 0, 3, 2, 2, 0, 3, 0]


@given(values)
def test_absorbing_state_is_terminal(reward):
    absorbing = [(1, tuple(range(2)), 0, False), (0, 0, 5, False)]  # equal, but not identical
    P = {0: [[(1, (0, 1), reward, False)], [(1, None, 1, True)]], (0, 1): [absorbing] * 2}
    world = World(P, 0)
    run = train(world, "sarsa", episodes=40, alpha=1, gamma=1, epsilon=1, seed=0, max_steps=9)
    assert run.lengths == [1] * 40
    assert run.q == {0: [reward, 1], (0, 1): [0, 0]}
    assert solve(world, gamma=1) == run.q


@parametrize_cases(
    "copy_world", deepcopy=deepcopy, pickle=lambda world: pickle.loads(pickle.dumps(world))
)
@pytest.mark.parametrize("seed, stream_count", [(None, 8), (0, 1)])
def test_only_seeded_copies_share_samples(copy_world, seed, stream_count):
    world = World([[[(0.5, 0, -1, False), (0.5, 0, 1, False)]]], 0)
    lake = frozen_lake(slippery=True)
    if seed is not None:
        world.reset(seed=seed)
        lake.action_space.seed(seed)

    def sample_streams(world, lake):
        rewards = tuple(world.step(0)[1] for _ in range(100))
        return rewards, tuple(lake.action_space.sample() for _ in range(100))

    sample_streams(world, lake)  # earlier use must not matter
    streams = [sample_streams(copy_world(world), copy_world(lake)) for _ in range(8)]
    assert len({rewards for rewards, _ in streams}) == stream_count
    assert len({actions for _, actions in streams}) == stream_count


@skip_under_mutmut
@pytest.mark.skipif(os.name != "posix", reason="needs fork")
def test_forked_process_has_independent_samples():
    script = """
import os, tdref
space = tdref.cliff_world().action_space
space.sample()
if os.fork():
    os.wait()
print([space.sample() for _ in range(100)])
"""
    child_samples, parent_samples = run_python("-c", script).stdout.splitlines()
    assert child_samples != parent_samples


@given(st.lists(st.integers(0, 3), min_size=1, max_size=4).filter(any), seeds, st.booleans())
def test_start_frequencies_match_distribution(weights, seed, is_dict):
    probabilities = [weight / sum(weights) for weight in weights]
    start = dict(enumerate(probabilities)) if is_dict else probabilities
    world = World([[TERMINATING_OUTCOMES]] * len(weights), start)
    world.reset(seed=seed)
    counts = Counter(world.reset()[0] for _ in range(2000))
    for state, probability in enumerate(probabilities):
        assert is_within_binomial_tolerance(probability, counts[state], 2000)


def test_start_distribution_gives_taxi_return():
    env = import_gymnasium().make("Taxi-v4").unwrapped
    taxi = World(env.P, env.initial_state_distrib)
    optimal = solve(taxi, gamma=1)
    assert round(evaluate(taxi, optimal, gamma=1), 2) == 7.93
    run = train_with_defaults(taxi, episodes=2000, alpha=0, epsilon=0, seed=0, q=optimal)
    assert fmean(run.returns) == pytest.approx(7.93, abs=0.3)


def assert_same_model(world, env, states):
    assert world.start == env.reset()[0]
    assert world.observation_space.n == env.observation_space.n
    for state, action in product(states, range(4)):
        expected = [(approx(probability), *fields) for probability, *fields in env.P[state][action]]
        assert world.P[state][action] == expected


def test_cliff_matches_gymnasium():
    env = import_gymnasium().make("CliffWalking-v1").unwrapped
    assert_same_model(cliff_world(), env, states=range(37))  # the agent acts only in these


@pytest.mark.parametrize("size", ["4x4", "8x8"])
@parametrize_cases("slippery", slippery=True, deterministic=False)
def test_lake_matches_gymnasium(size, slippery):
    env = import_gymnasium().make("FrozenLake-v1", map_name=size, is_slippery=slippery).unwrapped
    nonterminal = [state for state, cell in enumerate(env.desc.flat) if cell in b"SF"]
    assert_same_model(frozen_lake(env.desc.astype(str), slippery=slippery), env, nonterminal)
