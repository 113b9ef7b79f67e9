"""tdref's properties, and then its other tests. List them with pytest --collect-only -q.

This file needs only tdref.py beside it, with pytest and Hypothesis installed. A test that needs
more, such as NumPy or the worked examples, is skipped where that is absent.
"""

import ast
import doctest
import hashlib
import inspect
import json
import os
import pickle
import random
import re
import shlex
import signal
import subprocess
import sys
import warnings
from collections import Counter, defaultdict, namedtuple
from collections.abc import Sequence
from copy import deepcopy
from fractions import Fraction
from functools import partial
from itertools import batched, count, pairwise, product
from math import inf, nan, sqrt
from pathlib import Path
from select import select
from statistics import fmean, stdev
from types import MappingProxyType, SimpleNamespace

import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

import tdref
from tdref import (
    World,
    check,
    choose_action,
    cliff_world,
    evaluate,
    expected_sarsa_target,
    expected_value,
    frozen_lake,
    greedy_actions,
    make_table,
    policy_weights,
    q_learning_target,
    render,
    replay,
    sarsa_target,
    solve,
    train,
    update,
)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50)
settings.load_profile("seeded")

METHODS = ["q-learning", "sarsa", "expected-sarsa"]

# A strategy, such as `rows`, describes a set of inputs. @given(rows) runs the test below it on
# many such inputs, and if one fails, Hypothesis shrinks it to the simplest that still fails.
#
# The numbers are Fractions, so that a property can be stated with == and no tolerance. In floats,
# sum(policy_weights([1, 0, 0, 0], epsilon=0.3)) is 0.9999999999999999.
values = st.integers(-5, 5).map(Fraction)  # few enough that ties are common
rows = st.lists(values, min_size=1, max_size=5)
unit_interval = st.integers(0, 12).map(lambda twelfths: Fraction(twelfths, 12))
# Many wrong formulas give the correct result at 0 and at 1.
open_unit_interval = st.integers(1, 11).map(lambda twelfths: Fraction(twelfths, 12))
methods = st.sampled_from(METHODS)
seeds = st.integers(0, 2**32)


# ---- The three invariants, and the blog's thesis ----


@given(rows, unit_interval)
def test_weights_sum_to_one(row, epsilon):
    assert sum(policy_weights(row, epsilon=epsilon)) == 1


@given(rows, unit_interval)
def test_expected_value_never_exceeds_max(row, epsilon):
    assert expected_value(row, epsilon=epsilon) <= max(row)


@given(values, unit_interval, unit_interval)
def test_terminal_target_equals_reward(reward, gamma, epsilon):
    assert q_learning_target(reward, None, gamma=gamma) == reward
    assert sarsa_target(reward, None, None, gamma=gamma) == reward
    assert expected_sarsa_target(reward, None, gamma=gamma, epsilon=epsilon) == reward


@given(values, values, open_unit_interval, unit_interval, methods)
def test_train_terminal_target_equals_reward(reward, next_value, gamma, epsilon, method):
    outcome = (1, "end", reward, True)  # probability, next_state, reward, terminated
    world = World({"start": [[outcome]], "end": [[outcome]]}, start="start")
    q = {"start": [0], "end": [next_value]}
    train(world, method, episodes=1, alpha=1, gamma=gamma, epsilon=epsilon, q=q)
    assert q["start"] == [reward]  # at alpha 1, an action value becomes its target


@given(values, rows, open_unit_interval, unit_interval)
def test_expected_sarsa_never_exceeds_q_learning(reward, row, gamma, epsilon):
    target = expected_sarsa_target(reward, row, gamma=gamma, epsilon=epsilon)
    assert target <= q_learning_target(reward, row, gamma=gamma)


@given(values, rows, open_unit_interval, unit_interval)
def test_targets_differ_iff_exploration_is_suboptimal(reward, row, gamma, epsilon):
    target = expected_sarsa_target(reward, row, gamma=gamma, epsilon=epsilon)
    targets_differ = target != q_learning_target(reward, row, gamma=gamma)
    assert targets_differ == (epsilon > 0 and min(row) < max(row))


# ---- The core functions ----


@given(st.integers(1, 4), st.integers(1, 4), values)
def test_new_table_contains_initial_value(n_states, n_actions, initial):
    assert make_table(n_states, n_actions, initial) == [[initial] * n_actions] * n_states


@given(st.integers(1, 4), st.integers(1, 4))
def test_new_table_has_no_aliased_rows(n_states, n_actions):
    q = make_table(n_states, n_actions)
    assert len({id(row) for row in q}) == n_states


@given(rows)
@example([-1, -3, -2])
@example([inf, -inf, inf])
def test_greedy_actions_are_all_maximizers(row):
    maximizers = [
        action for action, value in enumerate(row) if all(value >= other for other in row)
    ]
    assert greedy_actions(row) == maximizers


@given(rows, unit_interval)
def test_non_greedy_weight_is_epsilon_over_n(row, epsilon):
    for action, weight in enumerate(policy_weights(row, epsilon=epsilon)):
        if row[action] < max(row):
            assert weight == epsilon / len(row)


@given(rows, unit_interval)
@example([1, 0, 1], Fraction(0))
def test_greedy_weights_are_equal(row, epsilon):
    weights = policy_weights(row, epsilon=epsilon)
    assert len({weights[action] for action in greedy_actions(row)}) == 1


def is_within_binomial_tolerance(probability, success_count, trial_count):
    standard_deviation = sqrt(trial_count * probability * (1 - probability))
    return abs(success_count - trial_count * probability) <= 5 * standard_deviation


@given(rows, unit_interval, seeds)
def test_action_frequencies_match_weights(row, epsilon, seed):
    rng = random.Random(seed)
    floats = [float(value) for value in row]  # faster than Fractions
    counts = Counter(choose_action(floats, epsilon=float(epsilon), rng=rng) for _ in range(3000))
    for action, weight in enumerate(policy_weights(row, epsilon=epsilon)):
        assert is_within_binomial_tolerance(weight, counts[action], 3000)


@given(rows, unit_interval)
def test_expected_value_is_weighted_sum(row, epsilon):
    weights = policy_weights(row, epsilon=epsilon)
    weighted_sum = sum(weights[action] * row[action] for action in range(len(row)))
    assert expected_value(row, epsilon=epsilon) == weighted_sum


@given(st.floats(-1e300, 1e300), st.integers(1, 12), st.floats(0, 1))
@example(0.1, 3, 0.3)
@example(0.7, 7, 1.0)
@example(0.1, 8, 1.0)
def test_expected_value_stays_within_row_range(value, n_actions, epsilon):
    assert expected_value([value] * n_actions, epsilon=epsilon) == value


@given(rows)
def test_expected_value_ignores_zero_weight_infinity(row):
    assert expected_value([-inf, *row], epsilon=Fraction(0)) == max(row)


@given(values, rows, open_unit_interval)
def test_sarsa_target_discounts_next_action_value(reward, row, gamma):
    for action, value in enumerate(row):
        assert sarsa_target(reward, row, action, gamma=gamma) == reward + gamma * value


@given(values, rows, open_unit_interval)
def test_q_learning_target_maximizes_sarsa_targets(reward, row, gamma):
    sarsa_targets = [sarsa_target(reward, row, action, gamma=gamma) for action in range(len(row))]
    assert q_learning_target(reward, row, gamma=gamma) == max(sarsa_targets)


@given(values, rows, open_unit_interval, unit_interval)
def test_expected_sarsa_target_averages_sarsa_targets(reward, row, gamma, epsilon):
    mean = sum(
        weight * sarsa_target(reward, row, action, gamma=gamma)
        for action, weight in enumerate(policy_weights(row, epsilon=epsilon))
    )
    assert expected_sarsa_target(reward, row, gamma=gamma, epsilon=epsilon) == mean


def compute_target(method, reward, row, next_action, gamma, epsilon):
    if method == "q-learning":
        return q_learning_target(reward, row, gamma=gamma)
    if method == "sarsa":
        return sarsa_target(reward, row, next_action, gamma=gamma)
    return expected_sarsa_target(reward, row, gamma=gamma, epsilon=epsilon)


@given(
    values,
    st.lists(st.tuples(values, values), min_size=1, max_size=5),
    open_unit_interval,
    unit_interval,
)
def test_targets_are_gamma_contractions(reward, pairs, gamma, epsilon):
    """Two rows that differ by at most d give targets that differ by at most gamma * d."""
    distance = max(abs(first - second) for first, second in pairs)
    first_row, second_row = zip(*pairs, strict=True)
    for method in METHODS:
        first_target = compute_target(method, reward, first_row, 0, gamma, epsilon)
        second_target = compute_target(method, reward, second_row, 0, gamma, epsilon)
        assert abs(first_target - second_target) <= gamma * distance


@given(values, values, unit_interval)
def test_update_interpolates_toward_target(old, target, alpha):
    q = [[old]]
    update(q, 0, 0, target, alpha=alpha)
    assert q == [[(1 - alpha) * old + alpha * target]]


@given(st.lists(rows, min_size=1, max_size=3), values, unit_interval, st.data())
def test_update_writes_only_returned_value(q, target, alpha, data):
    state = data.draw(st.integers(0, len(q) - 1))
    action = data.draw(st.integers(0, len(q[state]) - 1))
    expected = deepcopy(q)
    expected[state][action] = update(q, state, action, target, alpha=alpha)
    assert q == expected


# ---- Shared helpers ----

TEST_DIRECTORY = Path(__file__).parent
FIELD_NAMES = "state action reward next_state next_action"
HYPERPARAMETERS = dict(alpha=0.25, gamma=0.5, epsilon=0.125)
TERMINATING_OUTCOMES = [(1, 0, 0, True)]

approx = partial(pytest.approx, rel=1e-9, abs=1e-9)
import_numpy = partial(pytest.importorskip, "numpy")
import_pandas = partial(pytest.importorskip, "pandas")
import_gymnasium = partial(pytest.importorskip, "gymnasium")

epsilons = st.sampled_from([0, Fraction(1, 10), Fraction(1, 2), 1])
parametrize_method = pytest.mark.parametrize("method", METHODS)
skip_under_mutmut = pytest.mark.skipif(
    "MUTANT_UNDER_TEST" in os.environ, reason="needs the source of tdref.py, which mutmut rewrites"
)


def parametrize_cases(parameters, /, **cases):
    """Run a test once for each keyword argument, whose name is the id of that case."""
    return pytest.mark.parametrize(parameters, list(cases.values()), ids=list(cases))


@st.composite
def draw_model(
    draw,
    always_terminates=False,
    rewards=(-3, -1, 0, Fraction(1, 10), 2),
    max_outcomes=2,
    min_states=1,
    max_states=4,
):
    """Draw a model P in Fractions, with up to three actions in each state."""
    n_states = draw(st.integers(min_states, max_states))
    weights = st.integers(1, 3)
    next_states = st.integers(0, n_states - 1)
    terminated = st.sampled_from([False, False, True])
    outcome = st.tuples(weights, next_states, st.sampled_from(rewards), terminated)

    def draw_outcomes():
        outcomes = draw(st.lists(outcome, min_size=1, max_size=max_outcomes))
        if always_terminates:
            outcomes.append((1, 0, 1, True))
        total = sum(weight for weight, *_ in outcomes)
        return [(Fraction(weight, total), *fields) for weight, *fields in outcomes]

    return [[draw_outcomes() for _ in range(draw(st.integers(1, 3)))] for _ in range(n_states)]


@st.composite
def draw_model_and_table(draw, **model_options):
    P = draw(draw_model(**model_options))
    return P, [[float(draw(values)) for _ in actions] for actions in P]


class RecordingWorld(World):
    """A copy of a World that logs its transitions, and truncates after time_limit steps."""

    def __init__(self, world, time_limit=inf, reward_type=float):
        self.time_limit = time_limit
        self.reward_type = reward_type
        self.episodes = []
        super().__init__(world.P, world.start)
        self.episodes.clear()

    def reset(self, seed=None):
        self.episodes.append([])
        self.state, info = super().reset(seed=seed)
        return self.state, info

    def step(self, action):
        next_state, reward, terminated, _, info = super().step(action)
        self.episodes[-1].append((self.state, action, reward, None if terminated else next_state))
        self.state = next_state
        truncated = len(self.episodes[-1]) >= self.time_limit
        return next_state, self.reward_type(reward), terminated, truncated, info


def make_single_state_world(*actions):
    """Each action is (reward, terminated)."""
    return World([[[(1, 0, reward, terminated)] for reward, terminated in actions]], 0)


def make_stub_env(reset=(0, {}), step=(0, 1, True, False, {})):
    """The environment has only reset and step, which always return these results."""
    return SimpleNamespace(reset=lambda seed=None: reset, step=lambda action: step)


def make_env_with_spaces(observation_space, action_space):
    return SimpleNamespace(observation_space=observation_space, action_space=action_space)


def make_two_row_cliff(width):
    return cliff_world(["." * width, "S" + "C" * (width - 2) + "G"])


def make_transition(method, *fields):
    """Keep the fifth field, next_action, only for Sarsa."""
    return fields if method == "sarsa" else fields[:4]


def make_named_transition(field_names, *fields):
    return namedtuple("Transition", field_names)(*fields)


def train_with_defaults(world=None, method="sarsa", **overrides):
    world = world or make_single_state_world((1, True), (2, True))
    return train(world, method, **{"episodes": 1, **HYPERPARAMETERS, **overrides})


def replay_with_defaults(*transitions, q=None, method="q-learning", **overrides):
    q = [[1, 2], [3, 4]] if q is None else q
    return replay(q, transitions, method, **{**HYPERPARAMETERS, **overrides})


def run_python(*arguments, cwd=TEST_DIRECTORY):
    return subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)


# ---- Training ----


@given(
    draw_model_and_table(always_terminates=True),
    open_unit_interval,
    open_unit_interval,
    epsilons,
    seeds,
    methods,
)
def test_train_equals_replay_of_its_transitions(case, alpha, gamma, epsilon, seed, method):
    P, q = case
    world = RecordingWorld(World(P, 0))
    replayed = deepcopy(q)
    hyperparameters = dict(alpha=float(alpha), gamma=float(gamma), epsilon=float(epsilon))
    train(world, method, episodes=4, seed=seed, q=q, **hyperparameters)
    for episode in world.episodes:
        next_actions = [action for _, action, _, _ in episode[1:]] + [None]
        log = [
            make_transition(method, *fields, next_action)
            for fields, next_action in zip(episode, next_actions, strict=True)
        ]
        replay(replayed, log, method, **hyperparameters)
    assert q == replayed


@given(draw_model_and_table(always_terminates=True), seeds, methods)
def test_run_contains_table_returns_and_lengths(case, seed, method):
    P, q = case
    world = RecordingWorld(World(P, 0))
    run = train(world, method, episodes=4, seed=seed, q=q, **HYPERPARAMETERS)
    returns = [sum(reward for _, _, reward, _ in episode) for episode in world.episodes]
    assert run.q is q
    assert run.returns == approx(returns)
    assert run.lengths == [len(episode) for episode in world.episodes]


@parametrize_method
def test_only_sarsa_chooses_before_update(method):
    world = RecordingWorld(make_single_state_world((-10, False), (0, True)))
    train(world, method, episodes=1, alpha=1, gamma=0.5, epsilon=0, q=[[1, 0]])
    actions = [action for _, action, _, _ in world.episodes[0]]
    assert actions == ([0, 0, 1] if method == "sarsa" else [0, 1])


@given(draw_model_and_table(), open_unit_interval, seeds, methods, st.booleans())
def test_train_bootstraps_on_truncation(case, gamma, seed, method, env_truncates):
    P, before = case
    world = RecordingWorld(World(P, 0), time_limit=1 if env_truncates else inf)
    q = deepcopy(before)
    max_steps = None if env_truncates else 1
    train(
        world,
        method,
        episodes=1,
        alpha=1,
        gamma=gamma,
        epsilon=0,
        seed=seed,
        q=q,
        max_steps=max_steps,
    )
    [[(state, action, reward, next_state)]] = world.episodes  # one episode of one step
    next_value = 0 if next_state is None else max(before[next_state])
    assert q[state][action] == approx(reward + gamma * next_value)


@given(st.lists(unit_interval, min_size=1, max_size=5))
def test_alpha_schedule_receives_episode_index(alphas):
    world = make_single_state_world((8, True))
    run = train_with_defaults(world, episodes=len(alphas), alpha=lambda episode: alphas[episode])
    td_error = 8
    for alpha in alphas:
        td_error *= 1 - alpha
    assert run.q == [[approx(8 - td_error)]]


@given(st.integers(0, 5))
def test_epsilon_schedule_receives_episode_index(greedy_count):
    def get_epsilon(episode):
        return 0 if episode < greedy_count else 1

    world = make_single_state_world((8, True), (0, True))
    run = train_with_defaults(
        world, episodes=greedy_count + 40, epsilon=get_epsilon, seed=0, q=[[1, -1]]
    )
    assert run.returns[:greedy_count] == [8] * greedy_count
    assert set(run.returns[greedy_count:]) == {0, 8}


def sample_lake_lengths(seed):
    return train_with_defaults(frozen_lake(slippery=True), episodes=20, seed=seed).lengths


@given(seeds)
@settings(max_examples=10)
def test_seed_determines_run(seed):
    assert sample_lake_lengths(seed) == sample_lake_lengths(seed)


@given(seeds)
@settings(max_examples=10)
def test_runs_differ_without_shared_seed(seed):
    assert sample_lake_lengths(seed) != sample_lake_lengths(seed + 1)
    assert sample_lake_lengths(None) != sample_lake_lengths(None)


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


# ---- Environments ----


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


# ---- Replay ----


@given(values, values, rows, open_unit_interval, open_unit_interval, unit_interval, methods)
def test_replay_applies_td_update(old, reward, row, alpha, gamma, epsilon, method):
    q = {"a": [0, old], "b": list(row)}
    next_action = len(row) - 1
    transition = make_transition(method, "a", 1, reward, "b", next_action)
    [step] = replay(q, iter([transition]), method, alpha=alpha, gamma=gamma, epsilon=epsilon)
    target = compute_target(method, reward, row, next_action, gamma, epsilon)
    new = old + alpha * (target - old)
    assert q == {"a": [0, new], "b": row}
    assert step[:6] == ("a", 1, old, target, target - old, new)


@given(values, values, rows, open_unit_interval, open_unit_interval, unit_interval, methods)
def test_step_prints_correct_arithmetic(old, reward, row, alpha, gamma, epsilon, method):
    q = {"a": [0, old], "b": row}
    transition = make_transition(method, "a", 1, reward, "b", 0)
    [step] = replay(q, [transition], method, alpha=alpha, gamma=gamma, epsilon=epsilon)
    next_value = (step.target - reward) / gamma
    assert str(step).splitlines() == [
        f"future = {next_value}",
        f"target = {reward} + {gamma} * {next_value} = {step.target}",
        f"q['a'][1] = {old} + {alpha} * ({step.target} - {old}) = {step.new}",
    ]


def test_replay_consumes_transitions_lazily():
    q = [[0]]
    replay(q, ((0, 0, q[0][0] + 1, None) for _ in range(3)), "sarsa", alpha=1, gamma=1)
    assert q == [[3]]


def test_replay_does_not_scan_table():
    accessed_rows = {}

    class BillionRowTable(Sequence):
        def __len__(self):
            return 10**9

        def __getitem__(self, state):
            assert len(accessed_rows) < 1000
            return accessed_rows.setdefault(state, [0, 4])

    [step] = replay_with_defaults((99_999, 0, 2, 5), q=BillionRowTable())
    assert step.new == 1


def record_sarsa_run(n_actions, time_limit, seed):
    """Run Sarsa in a corridor until three episodes terminate, and return the table and the log."""
    backward = [[(1, 0, -1, False)]] * (n_actions - 1)  # only the last action goes forward
    world = World([[*backward, [(1, 1, -1, False)]], [*backward, [(1, 2, -1, True)]]], 0)
    q = make_table(2, n_actions)
    rng = random.Random(seed)
    log = []
    terminated_count = 0
    while terminated_count < 3:
        state, _ = world.reset()
        action = choose_action(q[state], epsilon=0.5, rng=rng)
        for _ in range(time_limit):
            next_state, reward, terminated, _, _ = world.step(action)
            if terminated:
                update(q, state, action, reward, alpha=0.25)
                log.append((state, action, reward, None, None))
                terminated_count += 1
                break
            next_action = choose_action(q[next_state], epsilon=0.5, rng=rng)
            target = sarsa_target(reward, q[next_state], next_action, gamma=0.5)
            update(q, state, action, target, alpha=0.25)
            log.append((state, action, reward, next_state, next_action))
            state, action = next_state, next_action
    return q, log


@given(st.integers(2, 4), st.integers(2, 5), seeds, st.sampled_from([(), (None,), (0,)]))
def test_replay_reproduces_truncated_sarsa_run(n_actions, time_limit, seed, terminal_suffix):
    learned, log = record_sarsa_run(n_actions, time_limit, seed)
    log = [fields[:4] + terminal_suffix if fields[3] is None else fields for fields in log]
    q = make_table(2, n_actions)
    replay(q, iter(log), "sarsa", **HYPERPARAMETERS)
    assert q == learned


@given(st.integers(2, 4), st.integers(2, 5), seeds, st.sampled_from([None, 2]))
def test_replay_rejects_and_undoes_done_flags(n_actions, time_limit, seed, terminal_state):
    _, log = record_sarsa_run(n_actions, time_limit, seed)
    log = [
        (*fields[:3], terminal_state, 1) if fields[3] is None else (*fields[:4], 0)
        for fields in log
    ]
    q = make_table(3, n_actions)
    with pytest.raises(ValueError, match="ambiguous"):
        replay(q, iter(log), "sarsa", **HYPERPARAMETERS)
    assert q == make_table(3, n_actions)


@given(
    st.lists(st.integers(0, 2), min_size=3, max_size=5),
    st.integers(0, 2),
    st.sampled_from([list, iter]),
)
@example([2, 1, 1], 0, list)
def test_replay_rejects_only_ambiguous_next_actions(actions, first_next_action, container):
    next_actions = [first_next_action, *actions[2:]]
    log = [
        (state, actions[state], -1, state + 1, next_action)
        for state, next_action in enumerate(next_actions)
    ]
    named_log = [make_named_transition(FIELD_NAMES, *fields) for fields in log]
    expected = replay(make_table(5, 3), named_log, "sarsa", **HYPERPARAMETERS)
    q = make_table(5, 3)
    if max(next_actions) <= 1 and first_next_action != actions[1]:
        with pytest.raises(ValueError, match="ambiguous"):
            replay(q, container(log), "sarsa", **HYPERPARAMETERS)
        assert q == make_table(5, 3)
    else:
        assert replay(q, container(log), "sarsa", **HYPERPARAMETERS) == expected


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 1)), min_size=2, max_size=4))
def test_replay_accepts_independent_binary_next_actions(action_pairs):
    log = [
        (state, action, -1, state + 1, next_action)
        for state, (action, next_action) in enumerate(action_pairs)
    ]
    steps = replay(make_table(5, 3), reversed(log), "sarsa", **HYPERPARAMETERS)
    assert len(steps) == len(log)


def record_random_walk(world, episodes, seed):
    """Return (state, action, reward, next_state) with int rewards, as Gymnasium's lake has."""
    rng = random.Random(seed)
    world.reset(seed=seed)
    log = []
    for _ in range(episodes):
        state, _ = world.reset()
        terminated = False
        while not terminated:
            action = rng.randrange(4)
            next_state, reward, terminated, _, _ = world.step(action)
            log.append((state, action, int(reward), next_state))
            state = next_state
    return log


@given(seeds, st.booleans(), methods)
def test_replay_rejects_and_undoes_reward_last(seed, slippery, method):
    log = record_random_walk(frozen_lake(slippery=slippery), 20, seed)
    swapped = [
        make_transition(method, state, action, next_state, reward, 2)
        for state, action, reward, next_state in log
    ]
    q = make_table(16, 4)
    with pytest.raises(ValueError, match="action, next_state, reward"):
        replay(q, iter(swapped), method, **HYPERPARAMETERS)
    assert q == make_table(16, 4)


@given(seeds, st.booleans())
def test_replay_accepts_lake_log(seed, is_shuffled):
    log = record_random_walk(frozen_lake(slippery=True), 20, seed)
    if is_shuffled:
        random.Random(seed).shuffle(log)
    assert len(replay_with_defaults(*log, q=make_table(16, 4))) == len(log)


@parametrize_cases(
    "log",
    bandit=[(0, index % 4, index % 2, 0) for index in range(30)],
    contextual_bandit=[(state, 0, state + 1, None) for state in range(15)],
    exam=[(0, 0, 1, 5), (1, 0, 2, 5), (2, 1, 3, 0), (3, 1, 4, 0), (4, 0, 0, 1)],
    reward_equals_next_state=[(state, 0, state + 1, state + 1) for state in range(15)],
    frequent_coincidences=[
        (index % 6, 0, (index + 1) % 6 if index % 5 else 0, 9) for index in range(60)
    ],
    repeated_transition=[(0, 0, 0, 1)] + [(1, 0, 1, 2)] * 30,
    repeated_sweep=[(0, 0, 1, 0), (1, 0, 2, 0), (2, 0, 0, 1)] * 30,
)
def test_replay_accepts_coincidental_rewards(log):
    assert len(replay_with_defaults(*log, q=make_table(16, 4))) == len(log)


# ---- Valid input ----


@given(st.sampled_from([str.upper, str.title]), st.sampled_from(["", " ", "_"]), methods)
def test_method_ignores_case_and_separators(change_case, separator, method):
    spelling = f" {change_case(method).replace('-', separator)}\n"
    transition = make_transition(method, 0, 0, 0, 0, 0)
    expected = replay_with_defaults(transition, method=method)
    assert replay_with_defaults(transition, method=spelling) == expected


@given(st.integers(1, 4), st.integers(1, 4), st.booleans(), st.data())
def test_layout_ignores_case_and_whitespace(height, width, is_lake, data):
    make_grid = partial(frozen_lake, slippery=True) if is_lake else cliff_world
    letters = st.sampled_from(".FGH" if is_lake else ".FGC")
    cells = [[data.draw(letters) for _ in range(width)] for _ in range(height)]
    cells[data.draw(st.integers(0, height - 1))][data.draw(st.integers(0, width - 1))] = "S"
    padding = data.draw(st.sampled_from(["", " ", "\t "]))
    newline = data.draw(st.sampled_from("\n\r"))
    lines = [padding + padding.join(row).lower().replace("f", ".") + padding for row in cells]
    expected = make_grid(["".join(row) for row in cells])
    for layout in cells, lines, newline + f"{newline}\n".join(lines) + newline:
        world = make_grid(layout)
        assert (world.P, world.start) == (expected.P, expected.start)


@given(st.lists(st.sampled_from([0, 1, 2, -1, 0.5, "b", None, (0, 1)]), min_size=1, unique=True))
@example([1, 0])
@example([0, 2])
def test_world_accepts_any_hashable_states(states):
    P = {state: [[(1, "END", 4, True)]] * (index + 1) for index, state in enumerate(states)}
    world = World(P, states[0])
    assert train_with_defaults(world).q[states[0]] == [1]
    solution = solve(world, gamma=1)
    for state in states:
        assert solution[state] == [4] * len(P[state])
    is_indexed = set(states) == set(range(len(states)))
    assert type(solution) is (list if is_indexed else dict)


@pytest.mark.parametrize("mapping", [frozendict, MappingProxyType])
def test_world_accepts_immutable_mappings(mapping):
    world = World(mapping({"a": mapping({0: [(1, None, 5, True)]})}), "a")
    assert solve(world, gamma=1) == {"a": [5]}


@parametrize_method
def test_train_needs_only_reset_and_step(method):
    cliff = cliff_world()
    expected = train_with_defaults(cliff, method, episodes=3, seed=0)
    for env in cliff, SimpleNamespace(reset=cliff.reset, step=cliff.step):
        run = train_with_defaults(env, method, episodes=3, seed=0, q=defaultdict(lambda: [0.0] * 4))
        assert [run.q[state] for state in range(48)] == expected.q


def test_train_ignores_foreign_model():
    env = make_stub_env()
    env.P = [[[0.5, 0.5, 0.5]] * 2] * 2  # indexed by state, next_state, action
    run = train_with_defaults(env, alpha=1, epsilon=0, q=[[0, 0.5, 0], [0, 0, 0]])
    assert run.q[0] == [0, 1, 0]


@parametrize_cases("function", render=render, evaluate=partial(evaluate, gamma=0.9))
def test_tools_do_not_modify_defaultdict(function):
    q = defaultdict(lambda: [0.0] * 4, {36: [1, 0, 0, 0]})
    expected = function(cliff_world(), [q.get(state, [0] * 4) for state in range(48)])
    assert function(cliff_world(), q) == expected
    assert q == {36: [1, 0, 0, 0]}


def test_offset_space_gives_dict_table():
    spaces = import_gymnasium().spaces
    env = make_env_with_spaces(spaces.Discrete(2, start=5), spaces.Discrete(1))
    assert train_with_defaults(env, episodes=0).q == {5: [0], 6: [0]}


def test_train_learns_blackjack_tuple_states():
    env = import_gymnasium().make("Blackjack-v1")
    q = train(env, "expected-sarsa", episodes=5000, alpha=0.1, gamma=1, epsilon=0.3, seed=0).q
    assert len(q) == 32 * 11 * 2
    assert all(greedy_actions(q[20, dealer, 0]) == [0] for dealer in range(1, 11))  # stick on 20


@given(rows, st.permutations(["go", "stay", -1, 0, (0, 1)]), methods, st.data())
def test_named_actions_match_indexed_actions(row, names, method, data):
    names = names[: len(row)]
    action = data.draw(st.integers(0, len(row) - 1))
    next_action = data.draw(st.integers(0, len(row) - 1))
    indexed = [list(row)]
    replay_with_defaults(
        make_transition(method, 0, action, 1, 0, next_action), q=indexed, method=method
    )
    named = {-1: dict(zip(names, row, strict=True))}
    transition = make_transition(method, -1, names[action], 1, -1, names[next_action])
    [step] = replay_with_defaults(transition, q=named, method=method)
    assert named == {-1: dict(zip(names, indexed[0], strict=True))}
    assert f"q[-1][{names[action]!r}] =" in str(step)


@parametrize_cases(
    "state",
    float=0.5,
    bool=True,
    negative=-1,
    tuple=(0, 1),
    named_tuple_with_item_field=namedtuple("State", "x item")(0, True),
)
def test_dict_table_accepts_any_state(state):
    q = {"won": None, "lost": None, state: [8]}  # terminal states need no row
    [step] = replay_with_defaults((state, 0, 0, state), q=q)
    assert step.new == 7


@given(st.permutations(range(8)), st.sampled_from([0, 1, False, True]), methods)
def test_named_fields_accept_any_order(order, terminated, method):
    names = "Index state action Reward next_state next_action terminated truncated"
    fields = list(zip(names.split(), [3, 0, 1, 2, 1, 0, terminated, True], strict=True))
    shuffled = dict(fields[index] for index in order)
    positional = make_transition(method, 0, 1, 2, None if terminated else 1, 0)
    expected = replay_with_defaults(positional, method=method)
    assert replay_with_defaults(shuffled, method=method) == expected
    assert (
        replay_with_defaults(make_named_transition(shuffled, *shuffled.values()), method=method)
        == expected
    )


@pytest.mark.parametrize(
    "names",
    [
        FIELD_NAMES,
        "s a r sp a2",
        "Obs act rew next_obs NEXT_ACT",
        "obs action reward next_obs ap",
        "s a r ns next_a",
        "s a r s_ a_",
        "obs act rew obs2 a2",
        "obs act rew obs_next a2",
        "obs action reward new_obs a2",
    ],
)
@given(st.permutations(range(5)), st.sampled_from([1, None]), methods)
@settings(max_examples=20)
def test_field_aliases_accept_any_order(names, order, next_state, method):
    positional = make_transition(method, 0, 1, 2, next_state, 0)
    named = {names.split()[index]: positional[index] for index in order if index < len(positional)}
    expected = replay_with_defaults(positional, method=method)
    assert replay_with_defaults(named, method=method) == expected
    assert (
        replay_with_defaults(make_named_transition(named, *named.values()), method=method)
        == expected
    )


def test_unknown_columns_require_terminated_column(tmp_path):
    pandas = import_pandas()
    log = [(0, 1, 2, 1, 7, False), (1, 0, 8, 0, 7, True)]
    columns = ["state", "action", "reward", "next_state", "episode", "terminated"]
    pandas.DataFrame(log, columns=columns).to_csv(tmp_path / "log.csv")
    frame = pandas.read_csv(tmp_path / "log.csv")
    expected = replay_with_defaults((0, 1, 2, 1), (1, 0, 8, None))
    assert replay_with_defaults(*frame.itertuples()) == expected
    with pytest.raises(ValueError, match="episode"):
        replay_with_defaults(*frame.rename(columns={"terminated": "done"}).itertuples())


@given(st.sampled_from([1, None]), methods)
def test_dict_needs_only_positional_fields(next_state, method):
    positional = make_transition(method, 0, 1, 2, next_state, 0)
    named = dict(zip(FIELD_NAMES.split()[: len(positional)], positional, strict=True))
    expected = replay_with_defaults(positional, method=method)
    assert replay_with_defaults(named, method=method) == expected


@pytest.mark.parametrize("dtype", ["float64", "Int64"])
def test_missing_values_require_terminated_column(dtype):
    log = [(0, 1, 2, 1, 0), (1, 0, 8, None, None)]
    frame = import_pandas().DataFrame(log, columns=FIELD_NAMES.split())
    frame = frame.astype({"next_state": dtype, "next_action": dtype})
    with pytest.raises(ValueError, match="terminated column"):
        replay_with_defaults(*frame.itertuples(), q=defaultdict(lambda: [1, 3]), method="sarsa")
    frame["terminated"] = frame.next_state.isna()
    expected = replay_with_defaults(*log, method="sarsa")
    assert replay_with_defaults(*frame.itertuples(), method="sarsa") == expected


@parametrize_method
@pytest.mark.parametrize("dtype", ["float16", "float32", "uint8", "bool"])
def test_numpy_scalars_give_python_floats(method, dtype):
    np = import_numpy()
    world = make_single_state_world((1, False), (0, True))
    numpy_floats = {name: np.float32(value) for name, value in HYPERPARAMETERS.items()}
    numpy_integers = dict(episodes=np.int64(30), seed=np.uint8(1), max_steps=np.int8(127))
    expected_run = train(world, method, episodes=30, seed=1, max_steps=127, **HYPERPARAMETERS)
    transition = make_transition(method, 0, 0, 1, 0, 1)
    [expected_step] = replay([[3, 0.1]], [transition], method, **HYPERPARAMETERS)
    for reward_type in np.dtype(dtype).type, partial(np.array, dtype=dtype):
        env = RecordingWorld(world, reward_type=reward_type)
        run = train(env, method, **numpy_integers, **numpy_floats)
        assert repr(run) == repr(expected_run)  # repr shows the types too
        transition = make_transition(method, 0, 0, reward_type(1), 0, 1)
        [step] = replay([[3, 0.1]], [transition], method, **numpy_floats)
        assert repr(step.new) == repr(expected_step.new)


@parametrize_method
def test_arrays_work_as_table_and_log(method):
    np = import_numpy()
    q = train_with_defaults(cliff_world(), method, episodes=3, seed=1).q
    array = train_with_defaults(cliff_world(), method, episodes=3, seed=1, q=np.zeros((48, 4))).q
    log = [make_transition(method, 0, 1, -2, 36, 3), make_transition(method, 36, 0, 5, 0, 1)]
    expected = replay(q, log, method, **HYPERPARAMETERS)
    assert replay(array, np.array(log), method, **HYPERPARAMETERS) == expected
    assert array.tolist() == q


def test_read_only_tools_accept_integer_arrays():
    cliff = cliff_world()
    optimal = import_numpy().array(solve(cliff, gamma=1)).astype(int)
    assert evaluate(cliff, optimal, gamma=1) == approx(-13)
    assert render(cliff, optimal) == render(cliff, optimal.tolist())


# ---- Invalid input ----


@given(st.floats().filter(lambda value: not 0 <= value <= 1), st.none() | rows)
@example(nan, None)
@example(1.5, [0])
def test_invalid_hyperparameter_is_named(invalid, row):
    world = make_single_state_world((1, True))
    for function, names in [
        (partial(policy_weights, [1]), ["epsilon"]),
        (partial(choose_action, [1], rng=random), ["epsilon"]),
        (partial(q_learning_target, 1, row), ["gamma"]),
        (partial(sarsa_target, 1, row, 0), ["gamma"]),
        (partial(expected_sarsa_target, 1, row), ["gamma", "epsilon"]),
        (partial(update, [[0]], 0, 0, 1), ["alpha"]),
        (partial(replay_with_defaults, (0, 0, 1, 1), method="expected-sarsa"), HYPERPARAMETERS),
        (train_with_defaults, HYPERPARAMETERS),
        (partial(solve, world), ["gamma", "epsilon"]),
        (partial(evaluate, world, [[0]]), ["gamma", "epsilon"]),
    ]:
        for invalid_name in names:
            with pytest.raises(ValueError, match=f"^{invalid_name} "):
                function(**{name: invalid if name == invalid_name else 0.5 for name in names})


WHOLE_ROW_FUNCTIONS = [
    greedy_actions,
    partial(choose_action, epsilon=0, rng=random),
    partial(choose_action, epsilon=1, rng=random),
    partial(expected_value, epsilon=0),
    partial(expected_value, epsilon=1),
    partial(q_learning_target, 0, gamma=0.9),
]


@given(rows)
def test_row_rejects_dict_and_table(row):
    dict_row = {action: float(value) for action, value in enumerate(row)}
    for function in [*WHOLE_ROW_FUNCTIONS, partial(sarsa_target, 0, next_action=0, gamma=0.9)]:
        for invalid in dict_row, [row, row]:
            with pytest.raises(ValueError, match="list of numbers"):
                function(invalid)


@given(rows, st.integers(0, 5))
def test_row_rejects_nan_at_any_index(row, index):
    for function in WHOLE_ROW_FUNCTIONS:
        with pytest.raises(ValueError, match="NaN"):
            function([*row[:index], nan, *row[index:]])


@pytest.mark.filterwarnings("ignore:.*masked element")  # NumPy warns before tdref raises
def test_row_rejects_masked_value():
    with pytest.raises(ValueError, match="masked"):
        expected_value(import_numpy().ma.array([4.0, 2, 9], mask=[0, 0, 1]), epsilon=0.3)


@given(st.integers(3, 9), st.booleans())
@example(4, True)
def test_update_rejects_only_aliased_rows(n_states, is_dict):
    for unaliased_state, state in product(range(n_states), repeat=2):
        aliased_row = [0]
        q = dict.fromkeys(range(n_states), aliased_row) if is_dict else [aliased_row] * n_states
        q[unaliased_state] = [5]
        if state == unaliased_state:
            assert update(q, state, 0, 10, alpha=0.5) == 7.5
        else:
            with pytest.raises(ValueError, match="same list"):
                update(q, state, 0, 10, alpha=0.5)
        assert aliased_row == [0]


@parametrize_method
@parametrize_cases(
    "fields",
    nan_reward=(0, 1, nan, 1),
    infinite_reward=(0, 1, -inf, None),
    negative_state=(-1, 0, 1, 1),
    negative_action=(0, -1, 1, 1),
    negative_next_state=(0, 1, 1, -1),
    float_next_state=(0, 1, 1, 1.0),
    boolean_next_state=(0, 1, 1, True),
)
def test_replay_error_preserves_earlier_updates(fields, method):
    q = [[0, 0], [3, 4]]
    with pytest.raises(ValueError):
        replay_with_defaults(
            (0, 0, 4, None), make_transition(method, *fields, 0), q=q, method=method
        )
    assert q == [[1, 0], [3, 4]]


def test_train_rejects_negative_state():
    env = make_stub_env(step=(-1, 1, False, True, {}))
    with pytest.raises(KeyError):
        train_with_defaults(env, q=[[0], [5]])
    env.observation_space = env.action_space = SimpleNamespace(n=1)  # train now creates the table
    with pytest.raises(KeyError):
        train_with_defaults(env)


# Each case below is a pattern that names the cause, and an input that would otherwise give a wrong
# result or a misleading error. A lambda defers an import, so that a missing library skips the case.


@parametrize_cases(
    "cause, call",
    too_many_entries=("entries", lambda: make_table(10**9, 4)),
    no_states=("positive", lambda: make_table(-1, 4)),
    negative_next_action=("next_action", lambda: sarsa_target(0, [1, 2], -1, gamma=1)),
    true_next_action=("flag", lambda: sarsa_target(0, [1, 2], True, gamma=1)),
    false_next_action=("flag", lambda: sarsa_target(0, [1, 2], False, gamma=1)),
    matrix_row=("table", lambda: sarsa_target(0, import_numpy().ones((2, 2)), 0, gamma=1)),
    td_error_overflow=("finite", lambda: update([[-1e308]], 0, 0, 1e308, alpha=1)),
    data_frame=(
        "DataFrame",
        lambda: update(import_pandas().DataFrame([[0.0] * 4] * 4), 2, 1, 10, alpha=0.5),
    ),
    pair_keys=("row of values", lambda: update({("A", 0): 1.0}, "A", 0, 1, alpha=1)),
)
def test_core_function_errors_name_cause(cause, call):
    with pytest.raises(ValueError, match=cause):
        call()


@parametrize_cases(
    "cause, make_arguments",
    negative_episodes=("episodes", lambda: dict(episodes=-1)),
    zero_max_steps=("max_steps", lambda: dict(max_steps=0)),
    endless_episode=("max_steps", lambda: dict(world=make_single_state_world((-1, False)))),
    reset_without_info=("state, info", lambda: dict(world=make_stub_env(reset=(0, 1)), q=[[0]])),
    unknown_shape=("q must be given", lambda: dict(world=make_stub_env())),
    short_row=("2 actions", lambda: dict(q=[[0]])),
    integer_array=("integer", lambda: dict(q=import_numpy().array([[1, 2]]))),
    data_frame=("DataFrame", lambda: dict(q=import_pandas().DataFrame([[0.0] * 2]))),
    flat_defaultdict=("row of values", lambda: dict(q=defaultdict(float))),
    aliased_lists=("same list", lambda: dict(world=cliff_world("SG"), q=[[0] * 4] * 2)),
    aliased_arrays=(
        "same list",
        lambda: dict(world=cliff_world(), q=[import_numpy().zeros(4)] * 48),
    ),
    infinite_value=("use a World", lambda: dict(world=cliff_world(), q=make_table(48, 4, -inf))),
)
def test_train_errors_name_cause(cause, make_arguments):
    arguments = make_arguments()
    with pytest.raises(ValueError, match=cause):
        train_with_defaults(**arguments)


@parametrize_cases(
    "cause, make_spaces",
    too_large=("entries", lambda spaces: [spaces.Discrete(4000)] * 2),
    not_discrete=("Discrete", lambda spaces: [spaces.Discrete(2), spaces.MultiBinary(2)]),
    actions_from_one=("from 0", lambda spaces: [spaces.Discrete(2, start=1)] * 2),
)
def test_space_errors_name_cause(cause, make_spaces):
    env = make_env_with_spaces(*make_spaces(import_gymnasium().spaces))
    with pytest.raises(ValueError, match=cause):
        train_with_defaults(env)


@parametrize_cases(
    "cause, q, transition",
    alternating_aliases=("same list", [[0], [1]] * 50_000, (0, 0, 1, 1)),
    pair_keys=("row of values", {("A", 0): 0.0, ("A", 1): 0.0}, ("A", 0, 1, "A")),
    defaultdict_row=("legal action", [defaultdict(float, {0: -1})], (0, 0, 1, 0)),
    reward_last=("order", {0: [0], 1: [0]}, (0, 0, 1, 1.0)),
)
def test_replay_table_errors_name_cause(cause, q, transition):
    with pytest.raises(ValueError, match=cause):
        replay_with_defaults(transition, q=q)


@parametrize_cases(
    "cause, method, transition",
    no_next_action=("next_state=None", "sarsa", (0, 0, 1, 1)),
    extra_field=("only Sarsa", "q-learning", (0, 1, 1, 1, 1)),
    fractional_state=(
        "1.5",
        "q-learning",
        dict(state=0, action=1, reward=1, next_state=1.5, terminated=False),
    ),
    string_flag=(
        "True",
        "q-learning",
        dict(state=0, action=1, reward=1, next_state=1, terminated="False"),
    ),
    truncated_without_next_state=(
        "contradicts terminated=False",
        "q-learning",
        dict(state=0, action=0, reward=1, next_state=None, terminated=False, truncated=True),
    ),
    duplicate_field=("one state", "q-learning", dict(s=0, obs=1, a=1, r=1, s2=1)),
    absorbing_flag=("fields", "sarsa", make_named_transition("s a r s2 absorbing", 0, 0, 1, 1, 1)),
    unknown_names=(
        r"tuple\(transition",
        "q-learning",
        make_named_transition("st ac nxt rwd", 0, 0, 1, 1),
    ),
    unknown_flag=("fields", "sarsa", make_named_transition("s a r s2 terminal", 0, 1, 1, 1, 1)),
    leading_index=(
        "needs a next_action",
        "sarsa",
        make_named_transition("Index s a r s2", 0, 0, 1, 1, 1),
    ),
)
def test_transition_errors_name_cause(cause, method, transition):
    with pytest.raises(ValueError, match=cause):
        replay_with_defaults(transition, method=method)


@parametrize_cases(
    "cause, make_fields",
    boolean_next_action=("flag", lambda np: (0, 1, 1, 0, np.True_)),
    record=("each transition", lambda np: np.rec.fromrecords([(0, 1, 1, 1, 0)])[0]),
    masked_reward=("masked", lambda np: np.ma.masked_equal((0, 0, 7, 1, 0), 7)),
    masked_next_state=("masked", lambda np: np.ma.masked_equal((0, 0, 7, 1, 0), 1)),
)
def test_numpy_transition_errors_name_cause(cause, make_fields):
    transition = make_fields(import_numpy())
    with pytest.raises(ValueError, match=cause):
        replay_with_defaults(transition, q=[{0: 0, 1: 5}, {0: 1, 1: 2}], method="sarsa")


@parametrize_cases(
    "cause, P",
    named_actions=(
        "'tired'.*from 0",
        {0: [TERMINATING_OUTCOMES], "tired": {"rest": TERMINATING_OUTCOMES}},
    ),
    skipped_action=("gap", {0: {0: TERMINATING_OUTCOMES, 2: TERMINATING_OUTCOMES}}),
    low_total=(r"P\[0\]\[1\].*sum", [[TERMINATING_OUTCOMES, [(0.99, 0, 0, True)]]]),
    negative_probability=(
        "nonnegative",
        [[[(-1, 0, 0, True), *TERMINATING_OUTCOMES * 2]]],
    ),
    nan_reward=("reward", [[[(1, 0, nan, True)]]]),
    flag_before_reward=("terminated", [[[(1, 0, True, -1)]]]),
    missing_next_state=(r"P\[0\]\[0\].*actions in P, got 1", [[[(1, 1, 0, False)]]]),
)
def test_model_errors_name_cause(cause, P):
    with pytest.raises(ValueError, match=cause):
        World(P, 0)


@parametrize_cases(
    "cause, call",
    ragged_rows=("2 cells", lambda: cliff_world("S.\n..G")),
    two_starts=("one S", lambda: cliff_world("SSG")),
    lake_letter=("letters", lambda: cliff_world("SHG")),
    spaces_between_rows=("ambiguous", lambda: cliff_world(".. SG")),
    too_large=(
        "250,000",
        lambda: frozen_lake(["S" + "F" * 999] + ["F" * 1000] * 999, slippery=True),
    ),
    string_slippery=("slippery", lambda: frozen_lake(slippery="no")),
)
def test_grid_errors_name_cause(cause, call):
    with pytest.raises(ValueError, match=cause):
        call()


@parametrize_cases(
    "cause, start",
    negative_probability=("nonnegative", {0: 1, 1: -0.5, 2: 0.5}),
    low_total=("sum to 1", [0.5, 0.4, 0]),
    state_without_actions=("actions in P, got 2", [0.5, 0, 0.5]),
    unknown_state=("actions in P, got 'a'", {"a": 1}),
    list_of_states=("3 probabilities", [0, 1]),
    reset_result=("must be a state", (0, {})),
)
def test_start_errors_name_cause(cause, start):
    with pytest.raises(ValueError, match=f"^start .*{cause}"):
        World([[TERMINATING_OUTCOMES], [TERMINATING_OUTCOMES], []], start)


@given(st.lists(st.integers(-1, 3), min_size=1, unique=True))
@example([1, 2, 3])
@example([2, 0, 1])
def test_start_list_requires_states_from_zero(states):
    P = {state: [TERMINATING_OUTCOMES] for state in states}
    start = [0] * (len(states) - 1) + [1]
    if sorted(states) == list(range(len(states))):
        assert World(P, start).start == {max(states): 1}
    else:
        with pytest.raises(ValueError, match="dict of probabilities by state, got"):
            World(P, start)


@parametrize_cases(
    "function",
    evaluate=partial(evaluate, gamma=0.9),
    render=render,
    train=lambda world, q: train_with_defaults(world, q=q),
)
@parametrize_cases("container", dict=dict, defaultdict=partial(defaultdict, lambda: [0.0] * 4))
def test_json_table_error_names_key(function, container):
    q = container(json.loads(json.dumps(dict(enumerate(make_table(16, 4))))))
    with pytest.raises(ValueError, match="key '0'"):
        function(frozen_lake(slippery=False), q)
    assert len(q) == 16


def test_three_dimensional_table_is_rejected():
    q = import_numpy().zeros((2, 2, 4))
    with pytest.raises(ValueError, match="2-D"):
        replay_with_defaults(((0, 0), 1, -1, (0, 1)), q=q)
    with pytest.raises(ValueError, match="2-D"):
        update(q, 0, 1, -1, alpha=0.5)
    with pytest.raises(ValueError, match="state is a tuple"):
        update(q, (0, 0), 1, -1, alpha=0.5)


@pytest.mark.parametrize("action", [4, -1, "up"])
def test_step_error_names_action_range(action):
    with pytest.raises(ValueError, match=f"0 to 3.*{action}"):
        cliff_world().step(action)


@pytest.mark.parametrize("layout, can_terminate", [("S.G", True), ("S..", False)])
def test_loop_error_suggests_only_valid_fixes(layout, can_terminate):
    with pytest.raises(ValueError, match="gamma below 1") as caught:
        evaluate(cliff_world(layout), [[1, 0, 0, 0]] * 3, gamma=1)
    assert ("epsilon" in str(caught.value)) == can_terminate


def test_step_after_termination_is_rejected():
    world = make_single_state_world((1, True))
    world.step(0)
    with pytest.raises(ValueError, match="reset"):
        world.step(0)


@parametrize_cases(
    "cause, call",
    solve=("unwrapped.P.*initial_state_distrib", lambda env: solve(env, gamma=0.99)),
    evaluate=(
        "unwrapped.P.*initial_state_distrib",
        lambda env: evaluate(env, make_table(16, 4), gamma=0.99),
    ),
    render=("frozen_lake", lambda env: render(env, make_table(16, 4))),
)
def test_tools_reject_gymnasium_env(cause, call):
    env = import_gymnasium().make("FrozenLake-v1")
    with pytest.raises(ValueError, match=cause):
        call(env)


@parametrize_cases(
    "cause, call",
    no_grid=("cliff_world", lambda: render(make_single_state_world((1, True)), [[0]])),
    extra_row=("48 states", lambda: render(cliff_world(), make_table(49, 4))),
    policy_as_table=("row of values", lambda: evaluate(cliff_world("SG"), {0: 1, 1: 0}, gamma=1)),
    run_as_table=(
        "a Run",
        lambda: evaluate(cliff_world(), train_with_defaults(cliff_world()), gamma=1),
    ),
    too_many_states=("2,000", lambda: solve(World([[TERMINATING_OUTCOMES]] * 2001, 0), gamma=1)),
    greedy_loop=("loop at state 36", lambda: evaluate(cliff_world(), [[0, 0, 0, 1]] * 48, gamma=1)),
    positive_loop=(
        "^the policy can loop at state 0",
        lambda: solve(make_single_state_world((0, True), (1, False)), gamma=1),
    ),
    overflow=("too rarely", lambda: solve(make_two_row_cliff(1000), gamma=1, epsilon=1)),
    false_ties=("float precision", lambda: solve(make_two_row_cliff(44), gamma=1, epsilon=0.9)),
)
def test_tool_errors_name_cause(cause, call):
    with pytest.raises(ValueError, match=cause):
        call()


# ---- Dynamic programming ----


def compute_exact_return(P, q, gamma, epsilon):
    """Return the expected return from state 0 as a Fraction, or None if it is undefined.

    This oracle is independent of tdref's solver: it uses Gauss-Jordan elimination.
    """
    is_absorbing = [
        all(outcome[1:] == (state, 0, False) for outcomes in actions for outcome in outcomes)
        for state, actions in enumerate(P)
    ]

    def list_outcomes(state):
        weights = policy_weights(q[state], epsilon=Fraction(epsilon))
        return [
            (weight * probability, next_state, reward, terminated or is_absorbing[next_state])
            for action, weight in enumerate(weights)
            if weight
            for probability, next_state, reward, terminated in P[state][action]
        ]

    def find_reachable(start):
        states = {start}
        for _ in P:
            states |= {
                next_state
                for state in states
                for _, next_state, _, terminated in list_outcomes(state)
                if not terminated
            }
        return states

    def has_reachable_reward(start):
        return any(
            reward for state in find_reachable(start) for _, _, reward, _ in list_outcomes(state)
        )

    reachable = find_reachable(0)
    # An equation has a coefficient for each state's value, and "reward" for its right-hand side.
    equations = {state: Counter({state: Fraction(1)}) for state in reachable}
    for state in filter(has_reachable_reward, reachable):  # the others have value 0
        for probability, next_state, reward, terminated in list_outcomes(state):
            equations[state]["reward"] += probability * reward
            if not terminated:
                equations[state][next_state] -= gamma * probability
    for state, pivot in equations.items():
        if pivot[state] == 0:
            return None
        for other in reachable - {state}:
            factor = equations[other][state] / pivot[state]
            equations[other].subtract({term: factor * value for term, value in pivot.items()})
    return equations[0]["reward"] / equations[0][0]


@given(draw_model_and_table(), open_unit_interval, epsilons)
def test_evaluate_solves_bellman_equations(case, gamma, epsilon):
    P, q = case
    expected = compute_exact_return(P, q, gamma, epsilon)
    assert evaluate(World(P, 0), q, gamma=gamma, epsilon=epsilon) == approx(expected)


@st.composite
def draw_looping_model(draw, max_states=9):
    """Draw a model in which many actions are self-transitions of reward 0."""
    P = draw(draw_model(rewards=(0, 0, 0, -1, 1), min_states=3, max_states=max_states))
    for state, actions in enumerate(P):
        if draw(st.booleans()):
            actions.insert(0, [(1, state, 0, False)])
    return P


@st.composite
def draw_looping_model_and_table(draw):
    P = draw(draw_looping_model())
    return P, [[draw(st.integers(0, 1)) for _ in actions] for actions in P]


@given(draw_looping_model_and_table(), st.just(0) | epsilons)
@settings(max_examples=500)
def test_evaluate_accepts_only_zero_reward_loops(case, epsilon):
    P, q = case
    expected = compute_exact_return(P, q, 1, epsilon)
    if expected is None:
        with pytest.raises(ValueError, match="loop"):
            evaluate(World(P, 0), q, gamma=1, epsilon=epsilon)
    else:
        assert evaluate(World(P, 0), q, gamma=1, epsilon=epsilon) == approx(expected)


def test_evaluate_counts_probability_of_entering_loop():
    q = [[1, 0, 0, 0], [1, 0, 1, 0], [1, 0, 1, 0], [0, 0, 0, 0]]  # state 0 never leaves
    assert evaluate(frozen_lake(".S.G", slippery=False), q, gamma=1) == approx(1 / 3)


def test_evaluate_accepts_reward_before_loop():
    P = [[[(1, 1, 5, False)]], [[(1, 1, 0, False)], [(1, None, -1, True)]]]
    world = World(P, {1: 0.5, 0: 0.5})
    assert evaluate(world, solve(world, gamma=1), gamma=1) == approx(2.5)


@given(draw_model_and_table(), open_unit_interval, unit_interval)
def test_evaluate_averages_over_start_states(case, gamma, probability):
    P, q = case
    last_state = len(P) - 1
    start = Counter({0: probability}) + Counter({last_state: 1 - probability})
    first, last = [evaluate(World(P, state), q, gamma=gamma) for state in (0, last_state)]
    expected = probability * first + (1 - probability) * last
    assert evaluate(World(P, start), q, gamma=gamma) == approx(expected)


def generate_deterministic_policies(P):
    """Yield a table for each way to make one action greedy in every state."""
    for greedy in product(*(range(len(actions)) for actions in P)):
        q = [[0] * len(actions) for actions in P]
        for state, action in enumerate(greedy):
            q[state][action] = 1
        yield q


discounted_problems = st.tuples(draw_model(), open_unit_interval)
undiscounted_problems = st.tuples(draw_model(rewards=(-3, -1, 0)), st.just(1))  # no positive loop


@given(discounted_problems | undiscounted_problems, epsilons)
@settings(max_examples=200)
def test_solve_matches_exhaustive_search(problem, epsilon):
    P, gamma = problem
    returns = [
        compute_exact_return(P, q, gamma, epsilon) for q in generate_deterministic_policies(P)
    ]
    returns = [value for value in returns if value is not None]
    if returns:
        solution = solve(World(P, 0), gamma=gamma, epsilon=epsilon)
        assert compute_exact_return(P, solution, gamma, epsilon) == max(returns)
        assert expected_value(solution[0], epsilon=float(epsilon)) == approx(max(returns))
    else:
        with pytest.raises(ValueError, match="every policy"):
            solve(World(P, 0), gamma=gamma, epsilon=epsilon)


@given(draw_model(rewards=(0, 0, 0, -1)), values, epsilons)
@example([[[(1, 0, 0, False)], [(1, 0, -1, True)]]], 0, 0)
@example([[[(1, 1, 0, False)]], [[(1, 0, 0, False)]]], 0, 0)
@settings(max_examples=200)
def test_undiscounted_solution_is_discounted_limit(P, terminal_bonus, epsilon):
    def add_bonus(probability, next_state, reward, terminated):
        return probability, next_state, reward + terminal_bonus * terminated, terminated

    P = [[[add_bonus(*outcome) for outcome in outcomes] for outcomes in actions] for actions in P]
    world = World([*P, [TERMINATING_OUTCOMES]], len(P))  # the start has a finite value
    solution = solve(world, gamma=1, epsilon=epsilon)
    limit = solve(world, gamma=1 - 1e-11, epsilon=epsilon)
    for row, limit_row in zip(solution, limit, strict=True):
        expected = [value if value > -1e5 else -inf for value in limit_row]
        assert row == pytest.approx(expected, rel=1e-4, abs=1e-4)


def test_lake_with_hole_penalty_has_value_zero():
    env = import_gymnasium().make("FrozenLake-v1", reward_schedule=(1, -10, 0)).unwrapped
    lake = World(env.P, env.initial_state_distrib)
    solution = solve(lake, gamma=1)
    assert max(solution[0]) == 0
    assert evaluate(lake, solution, gamma=1) == 0


def test_solve_accepts_loop_whose_rewards_cancel():
    P = [[[(1, 0, 0, False)], [(1, 1, 1, False)], [(1, None, -5, True)]], [[(1, 0, -1, False)]]]
    assert solve(World(P, 0), gamma=1) == [[0, 0, -5], [-1]]


def test_solve_requires_every_start_to_terminate():
    P = [[TERMINATING_OUTCOMES], [[(1, 1, -1, False)]]]
    with pytest.raises(ValueError, match="every policy"):
        solve(World(P, [0.5, 0.5]), gamma=1)


def make_random_model(seed):
    """Return a model of 100 states, each action of which has three random next states."""
    rng = random.Random(seed)

    def make_outcomes():
        return [(1 / 3, rng.randrange(100), rng.uniform(-1, 1), False) for _ in range(3)]

    return [[make_outcomes() for _ in range(4)] for _ in range(100)]


@given(draw_model() | seeds.map(make_random_model), open_unit_interval | st.just(0), epsilons)
def test_solution_is_fixed_point_of_target(P, gamma, epsilon):
    q = solve(World(P, 0), gamma=gamma, epsilon=epsilon)
    get_target = partial(expected_sarsa_target, gamma=gamma, epsilon=epsilon)
    for state, actions in enumerate(P):
        for action, outcomes in enumerate(actions):
            mean_target = sum(
                probability * get_target(reward, None if terminated else q[next_state])
                for probability, next_state, reward, terminated in outcomes
            )
            assert q[state][action] == approx(mean_target)


@given(
    draw_model_and_table(max_outcomes=1), open_unit_interval, open_unit_interval, epsilons, methods
)
def test_replay_sweeps_converge_to_solution(case, alpha, gamma, epsilon, method):
    P, q = case
    world = World(P, 0)
    if method != "expected-sarsa":
        epsilon = 0  # Sarsa's next action is greedy here, so that its target is deterministic too
    solution = solve(world, gamma=gamma, epsilon=epsilon)
    entries = [(state, action) for state in world.P for action in world.P[state]]

    def compute_max_error():
        return max(abs(q[state][action] - solution[state][action]) for state, action in entries)

    def generate_sweep():
        for state, action in entries:
            [(_, next_state, reward, terminated)] = world.P[state][action]
            yield dict(
                state=state,
                action=action,
                reward=reward,
                next_state=next_state,
                next_action=greedy_actions(q[next_state])[0],
                terminated=terminated,
            )

    bound = compute_max_error()
    for _ in range(40):
        replay(q, generate_sweep(), method, alpha=alpha, gamma=gamma, epsilon=epsilon)
        bound *= 1 - alpha * (1 - gamma)
        assert compute_max_error() <= bound + 1e-9


@given(st.sampled_from([1e-20, 1, 1e20]), st.permutations([0.1, 0.2, -0.3]))
def test_solve_ties_only_rounding_differences(scale, rewards):
    first, second, third = [scale * reward for reward in rewards]
    sequential = [(1, 1, first, False)]
    stochastic = [(1 / 4, 0, reward, True) for reward in (first, second, third, 0)]
    zero, slightly_less, far_less = [
        [(1, 0, reward * scale, True)] for reward in (0, -1e-11, -1e20)
    ]
    P = [
        [sequential, stochastic, zero, slightly_less, far_less],
        [[(1, 2, second, False)]],
        [[(1, 0, third, True)]],
    ]
    assert greedy_actions(solve(World(P, 0), gamma=1)[0]) == [0, 1, 2]


@given(st.lists(st.tuples(st.integers(-2, 2), st.sampled_from([0, 1e-9, 10, 1000])), min_size=1))
def test_solve_ties_exactly_the_equal_actions(actions):
    """Adding and subtracting an offset changes an action's value only by rounding error."""
    P = [
        [
            [(0.5, None, mean / 10 + offset, True), (0.5, None, mean / 10 - offset, True)]
            for mean, offset in actions
        ]
    ]
    [row] = solve(World(P, 0), gamma=1)
    for (first, (first_mean, _)), (second, (second_mean, _)) in product(
        enumerate(actions), repeat=2
    ):
        assert (row[first] == row[second]) == (first_mean == second_mean)


def test_solve_ties_across_distinct_value():
    zero, slightly_less = [[(1, None, reward, True)] for reward in (0, -1e-20)]
    rounded_down = [(1 / 4, None, reward, True) for reward in (-0.1, -0.2, 0.3, 0)]  # -1.4e-17
    [row] = solve(World([[zero, slightly_less, rounded_down]], 0), gamma=1)
    assert greedy_actions(row) == [0, 2]


@given(seeds, st.integers(-17, -11), st.sampled_from([0.9, 0.999, 1]), st.sampled_from([0, 0.1]))
def test_solve_terminates_on_near_ties(seed, exponent, gamma, epsilon):
    rng = random.Random(seed)

    def make_outcomes():
        reward = -1 + rng.randint(-3, 3) * 10**exponent
        return [(0.99, rng.randrange(30), reward, False), (0.01, None, reward, True)]

    world = World([[make_outcomes() for _ in range(3)] for _ in range(30)], 0)
    expected = -1 / (1 - 0.99 * gamma)  # every policy's value, if the rewards were all -1
    assert solve(world, gamma=gamma, epsilon=epsilon) == [[approx(expected)] * 3] * 30


@given(seeds)
@settings(max_examples=5)
def test_solve_propagates_distant_reward(seed):
    corridor = random.Random(seed).sample(range(500), 500)  # so that no state order helps
    P = {
        state: [[(1, state, 0, False)], [(1, next_state, 0, False)]]
        for state, next_state in pairwise(corridor)
    }
    P[corridor[-1]] = [[(1, None, 1, True)]]
    solution = solve(World(dict(sorted(P.items())), corridor[0]), gamma=0.99)
    assert max(solution[corridor[0]]) == approx(0.99**499)


@pytest.mark.parametrize("width, epsilon", [(1000, 0), (30, 0.9), (44, 1)])
def test_solve_handles_rare_termination(width, epsilon):
    cliff = make_two_row_cliff(width)
    up, right, down = [1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1, 0]
    optimal = [right] * (width - 1) + [down] + [up] * width
    expected = evaluate(cliff, optimal, gamma=1, epsilon=epsilon)
    solution = solve(cliff, gamma=1, epsilon=epsilon)
    assert evaluate(cliff, solution, gamma=1, epsilon=epsilon) == approx(expected)


def test_improper_action_has_infinite_cost():
    P = {
        "start": [[(1, "gamble", 5, False)], [(1, "end", 1, True), (0, "trap", 0, False)]],
        "gamble": [[(0.5, "trap", 0, False), (0.5, None, 9, True)]],
        "trap": [[(1, "trap", -1, False)]],
        "end": [],
        "safe": [[(1, None, 2, True)]],
    }
    expected = {"start": [-inf, 1], "gamble": [-inf], "trap": [-inf], "end": [], "safe": [2]}
    assert solve(World(P, "start"), gamma=1) == expected
    assert solve(World(P, "safe"), gamma=1, epsilon=0.1) == expected


def test_solve_rejects_positive_loop_with_no_exit():
    P = {"s": [[(1, "goal", 0, False)], [(1, "pit", -1, True)]], "goal": [[(1, "goal", 1, False)]]}
    with pytest.raises(ValueError, match=r"'goal'.*gamma below 1"):
        solve(World(P, "s"), gamma=1)


@given(st.lists(st.lists(values, min_size=1, max_size=3), min_size=1, max_size=3), epsilons)
@example([[1], [-1]], 0)
@example([[1], [-2]], 0)
@example([[1, -5]], Fraction(1, 10))
@example([[1, -5]], Fraction(1, 2))
@settings(max_examples=200)
def test_cycle_has_infinite_cost_iff_mean_reward_is_negative(rewards_by_state, epsilon):
    assume(not all(0 in rewards for rewards in rewards_by_state))  # that loop may have value 0
    length = len(rewards_by_state)
    P = {
        state: [[(1, (state + 1) % length, reward, False)] for reward in rewards]
        for state, rewards in enumerate(rewards_by_state)
    }
    P["bonus"] = [[(0.5, "bonus", 9, False), (0.5, 0, 9, False)]]  # positive, but it cannot last
    P["start"] = [TERMINATING_OUTCOMES]
    world = World(P, "start")
    if sum(expected_value(rewards, epsilon=Fraction(epsilon)) for rewards in rewards_by_state) < 0:
        assert solve(world, gamma=1, epsilon=epsilon)["bonus"] == [-inf]
    else:
        with pytest.raises(ValueError, match="gamma below 1"):
            solve(world, gamma=1, epsilon=epsilon)


# ---- Checking a learner ----


def choose_epsilon_greedy(row, epsilon, rng):
    if rng.random() < epsilon:
        return rng.randrange(len(row))
    return rng.choice([action for action, value in enumerate(row) if value == max(row)])


def learn_correctly(env, episodes, alpha, gamma, epsilon, *, method, policy, rng, log):
    """Learn as a student would. Each style and fault below is an edit to this source."""
    q = defaultdict(lambda: [0.0] * 4)
    returns = []
    for episode in range(episodes):
        state, _ = env.reset()
        action = policy(q[state], epsilon, rng)
        returns.append(0)
        for _ in range(1000):
            next_state, reward, terminated, truncated, _ = env.step(action)
            old = q[state][action]
            next_row = q[next_state]
            next_action = policy(next_row, epsilon, rng)
            max_value = max(next_row)
            if method == "q-learning":
                next_value = max_value
            elif method == "sarsa":
                next_value = next_row[next_action]
            else:
                next_value = (1 - epsilon) * max_value + epsilon * fmean(next_row)
            target = reward if terminated else reward + gamma * next_value
            q[state][action] = old + alpha * (target - old)
            returns[episode] += reward
            if log is not None:  # a snapshot of every variable, to compare with check's message
                log.append(
                    SimpleNamespace(
                        **locals(), table=[list(q.get(index, [0] * 4)) for index in range(3)]
                    )
                )
            if method != "sarsa":
                next_action = policy(next_row, epsilon, rng)
            state, action = next_state, next_action
            if terminated or truncated:
                break
    return q, returns


def make_learner(method, edits=frozendict(), policy=choose_epsilon_greedy, seed=0, calls=None):
    """Apply each {old: new} edit to learn_correctly. If calls is a list, log each call in it."""
    source = inspect.getsource(learn_correctly)
    for old, new in edits.items():
        assert source.count(old) == 1
        source = source.replace(old, new)
    namespace = dict(globals())
    exec(source, namespace)
    learn_edited = partial(
        namespace["learn_correctly"], method=method, policy=policy, rng=random.Random(seed)
    )

    def learn(env, episodes, alpha, gamma, epsilon):
        log = None if calls is None else []
        result = learn_edited(env, episodes, alpha, gamma, epsilon, log=log)
        if calls is not None:
            calls.append(SimpleNamespace(log=log, epsilon=epsilon))
        return result

    return learn


UPDATE = "old + alpha * (target - old)"
EXPECTED_VALUE = "(1 - epsilon) * max_value + epsilon * fmean(next_row)"
BOOTSTRAP_ON_TERMINATION = {"if terminated else": "if False else"}


def skip_update_if(condition):
    return {UPDATE: f"old if {condition} else {UPDATE}"}


def run_before_reset(statement):
    return {"state, _ = env.reset()": f"{statement}; state, _ = env.reset()"}


def replace_result(expression):
    return {"return q, returns": f"return {expression}"}


def choose_first_maximizer(row, epsilon, rng):
    return rng.randrange(4) if rng.random() < epsilon else row.index(max(row))


def convert_to_pair_keys(q):
    return {(state, action): q[state][action] for state in q for action in range(4)}


def remove_untried_actions(q):
    return {
        state: Counter({action: value for action, value in enumerate(row) if value})
        for state, row in q.items()
    }


def average_each_thousand(returns):
    if len(returns) < 1000:
        return []
    return [fmean(batch) for batch in batched(returns, 1000, strict=True)]


@parametrize_method
@parametrize_cases(
    "edits",
    unedited={},
    first_maximizer={"returns = []": "returns = []; policy = choose_first_maximizer"},
    choice_before_update={'method != "sarsa"': "False"},
    continues_after_truncation={"terminated or truncated": "terminated"},
    ten_step_limit={"range(1000)": "range(10)"},
    batched_returns=replace_result("q, average_each_thousand(returns)"),
    pair_keys=replace_result("convert_to_pair_keys(q)"),
    sparse_table=replace_result("remove_untried_actions(q)"),
    float32={"defaultdict(lambda: [0.0] * 4)": "import_numpy().zeros((3, 4), 'float32')"},
)
@pytest.mark.filterwarnings("error")
def test_check_accepts_correct_learner(edits, method):
    assert check(make_learner(method, edits), method.title())


@parametrize_method
@pytest.mark.filterwarnings("error")
def test_check_accepts_reseeding_learner(method):
    edits = {
        "state, _ = env.reset()": (
            "rng.seed(episode); env.action_space.seed(episode); "
            "state, _ = env.reset(seed=episode, options={})"
        ),
        "return q, returns": "env.close(); return q",
    }

    def learn(env, episodes, alpha, gamma, epsilon):
        def choose_with_space(row, epsilon, rng):
            return env.action_space.sample() if rng.random() < epsilon else row.index(max(row))

        return make_learner(method, edits, choose_with_space)(env, episodes, alpha, gamma, epsilon)

    assert check(learn, method)


@parametrize_cases(
    "edits, warning_count",
    every_reset=({"env.reset()": "env.reset(seed=42)"}, 1),
    before_every_reset=(run_before_reset("env.reset(seed=42)"), 1),
    once=({"returns = []": "returns = []; env.reset(seed=42)"}, 0),
    incremented=({"env.reset()": "env.reset(seed=42 + episode)"}, 0),
)
def test_check_warns_of_repeated_seed(edits, warning_count):
    with warnings.catch_warnings(record=True, action="default") as caught:
        assert check(make_learner("sarsa", edits), "sarsa")
    assert ["same seed" in str(warning.message) for warning in caught] == [True] * warning_count


def wrap_train(method):
    def learn(env, episodes, alpha, gamma, epsilon):
        return train(
            env, method, episodes=episodes, alpha=alpha, gamma=gamma, epsilon=epsilon, seed=0
        )

    return learn


@parametrize_method
def test_check_accepts_train(method):
    assert check(wrap_train(method), method)


@parametrize_cases(
    "method, pattern",
    q_learning=("q-learning", r"next row \[[^]]*\]\n"),
    sarsa=("sarsa", "action taken next"),
    expected_sarsa=("expected-sarsa", "weights"),
)
def test_check_rejects_other_methods(method, pattern):
    for other_method in set(METHODS) - {method}:
        with pytest.raises(AssertionError, match=pattern):
            check(wrap_train(other_method), method)


parametrize_terminal_bootstrap = parametrize_cases(
    "edits",
    always=BOOTSTRAP_ON_TERMINATION,
    if_truncated={"if terminated else": "if terminated and not truncated else"},
)


@parametrize_terminal_bootstrap
def test_check_warns_on_every_call(edits):
    with warnings.catch_warnings(record=True, action="default") as caught:
        for method in METHODS:
            assert check(make_learner(method, edits), method)
    assert len(caught) == 3


@parametrize_terminal_bootstrap
def test_check_respects_warning_filter(edits):
    with warnings.catch_warnings(record=True, action="ignore") as caught:
        assert check(make_learner("sarsa", edits), "sarsa")
    assert caught == []


@skip_under_mutmut
def test_check_warning_points_to_caller():
    with pytest.warns(UserWarning) as caught:
        check(make_learner("sarsa", BOOTSTRAP_ON_TERMINATION), "sarsa")
    assert caught[0].filename == __file__


@parametrize_terminal_bootstrap
def test_check_warning_has_no_exception_context(edits):
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning) as caught:
        check(make_learner("sarsa", edits), "sarsa")
    assert "terminated" in str(caught.value)
    assert caught.value.__context__ is None


# The edits that cause a fault, a pattern that check's message must match, and the affected methods.
Fault = namedtuple("Fault", "edits cause methods", defaults=["expected .*, got", METHODS])


def make_max_fault(expression):
    return Fault({"max(next_row)": expression}, methods=["q-learning", "expected-sarsa"])


def make_expected_value_fault(old, new):
    return Fault({old: new}, methods=["expected-sarsa"])


def choose_without_exploring_action_3(row, epsilon, rng):
    return rng.randrange(3) if rng.random() < epsilon else choose_epsilon_greedy(row, 0, rng)


def choose_action_0_if_all_negative(row, epsilon, rng):
    return choose_epsilon_greedy(row if max(row) >= 0 else [1, 0, 0, 0], epsilon, rng)


def choose_with_fixed_decision(sample, row, epsilon, rng):
    return rng.randrange(4) if sample < epsilon else choose_epsilon_greedy(row, 0, rng)


def choose_with_fixed_action(action, row, epsilon, rng):
    return action if rng.random() < epsilon else choose_epsilon_greedy(row, 0, rng)


UPDATE_FAULTS = {  # named as in the worked examples, under "I got a different number"
    "gamma omitted": Fault({"gamma * next_value": "next_value"}),
    "gamma multiplies the old value too": Fault({"(target - old)": "(target - gamma * old)"}),
    "terminal target of 0": Fault({"reward if terminated": "0 if terminated"}),
    "TD error's sign flipped": Fault({"old + alpha": "old - alpha"}),
    "old value not subtracted": Fault({"(target - old)": "target"}),
    "alpha omitted": Fault({UPDATE: "target"}),
    "(1 - alpha) * old - alpha * target": Fault({UPDATE: "(1 - alpha) * old - alpha * target"}),
    "last update skipped": Fault(skip_update_if("terminated or truncated")),
    "no bootstrapping on truncation": Fault(
        {"if terminated else": "if terminated or truncated else"}, "does not bootstrap"
    ),
    "bootstrapping on termination": Fault(BOOTSTRAP_ON_TERMINATION, methods=[]),  # only a warning
    "next row read at the current action": Fault(
        {"gamma * next_value": "gamma * next_row[action]"}
    ),
    "argmax starts from value 0, so returns action 0": make_max_fault(
        "max(next_row) if max(next_row) > 0 else next_row[0]"
    ),
    "argmax used in place of max": make_max_fault("next_row.index(max(next_row))"),
    "Sarsa uses the max": Fault({"next_row[next_action]": "max_value"}, methods=["sarsa"]),
    "each tied action gets the whole 1 - epsilon": make_expected_value_fault(
        "* max_value", "* max_value * next_row.count(max_value)"
    ),
    "epsilon divided among only the non-greedy actions": make_expected_value_fault(
        "fmean(next_row)", "fmean([value for value in next_row if value < max_value] or next_row)"
    ),
    "epsilon divided among all but the first greedy action": make_expected_value_fault(
        "fmean(next_row)", "fmean(sorted(next_row)[:-1])"
    ),
    "epsilon not divided by the number of actions": make_expected_value_fault(
        "fmean(next_row)", "sum(next_row)"
    ),
    "unweighted mean of the next row": make_expected_value_fault(EXPECTED_VALUE, "fmean(next_row)"),
}
LOOP_FAULTS = {
    "alpha used as gamma": Fault({"gamma * next_value": "alpha * next_value"}),
    "integer table": Fault({UPDATE: f"int({UPDATE})"}),
    "rounded target": Fault({"(target - old)": "(round(target, 2) - old)"}),
    "clipped next value": Fault({"gamma * next_value": "gamma * max(next_value, -3)"}),
    "no update on truncation": Fault(skip_update_if("truncated"), "truncated"),
    "no terminal branch and no gamma": Fault(
        BOOTSTRAP_ON_TERMINATION | {"gamma * next_value": "next_value"}, "next row"
    ),
    "entry scaled before the target": Fault(
        {"next_row = q[": "q[state][action] *= 1 - alpha; next_row = q["}, "self-transition"
    ),
    "no update on a self-transition": Fault(
        skip_update_if("next_state == state"), "self-transition"
    ),
    "no update at reward 0": Fault(skip_update_if("reward == 0"), "reward 0"),
    "no terminal update at reward 0": Fault(
        skip_update_if("terminated and reward == 0"), "reward 0, next state 2"
    ),
    "next state updated": Fault({"q[state][action] =": "q[next_state][action] ="}, "No step"),
    "table initialized to 1": Fault({"[0.0] * 4": "[1.0] * 4"}, "starts at 0"),
    "choice repeated": Fault({'method != "sarsa"': "True"}, "taken next", ["sarsa"]),
    "greedy choice repeated": Fault(
        {'method != "sarsa"': "True"} | run_before_reset("epsilon = 0"), "taken next", ["sarsa"]
    ),
    "rows in insertion order": Fault(replace_result("list(q.values())")),
    "last action never explored": Fault(
        run_before_reset("policy = choose_without_exploring_action_3"), ", 0%"
    ),
    "action 0 in a negative row": Fault(
        run_before_reset("policy = choose_action_0_if_all_negative"), r"not greedy.*\[-"
    ),
    "action kept between episodes": Fault(
        {"policy(q[state]": "action if episode else policy(q[state]"},
        r"^step \d+ is not greedy.*state \d",
    ),
    # Epsilon is in Expected Sarsa's target, so there a changed epsilon gives a wrong table.
    "minimum epsilon": Fault(
        run_before_reset("epsilon = max(epsilon, 0.05)"),
        r"not greedy.*At epsilon 0,|(?s:^q\[.*epsilon=0\.0\))",
    ),
    "epsilon decay": Fault(
        run_before_reset("epsilon *= 0.999"), r"^at epsilon 0\.6,|(?s:^q\[.*epsilon=0\.6\))"
    ),
    "exploration decided once per episode": Fault(
        run_before_reset("policy = partial(choose_with_fixed_decision, rng.random())"), "every step"
    ),
    "random action drawn once per episode": Fault(
        run_before_reset("policy = partial(choose_with_fixed_action, rng.randrange(4))"),
        "every step",
    ),
    "unbounded episodes": Fault({"range(episodes)": "count()"}, "^.*exactly 1 episode"),
    "extra episode": Fault({"range(episodes)": "range(episodes + 1)"}, "^.*exactly 1 episode"),
    "missing episode": Fault({"range(episodes)": "range(episodes - 1)"}, "stopped after 0"),
    "one step per episode": Fault({"range(1000)": "range(1)"}, "stopped after 1"),
    "action out of range": Fault({"env.step(action)": "env.step(4)"}, "^action must be"),
}
RARE_FAULTS = {  # visible only after thousands of steps
    "max starts from -10": make_max_fault("max(-10, *next_row)"),
    "slow alpha decay": Fault(run_before_reset("alpha *= 0.9 if episode % 100 == 99 else 1")),
}


def expand_methods(faults):
    return {
        f"{name}, in {method}": (method, fault)
        for name, fault in faults.items()
        for method in fault.methods
    }


COMMON_FAULT_CASES = expand_methods(UPDATE_FAULTS | LOOP_FAULTS)


def get_failure_message(learn, method):
    with pytest.raises(AssertionError) as caught:
        check(learn, method)
    return str(caught.value)


@parametrize_cases("method, fault", **COMMON_FAULT_CASES)
def test_check_reports_cause_of_fault(method, fault):
    message = get_failure_message(make_learner(method, fault.edits), method)
    assert re.search(fault.cause, message)
    assert ("does not bootstrap" in message) == (fault.cause == "does not bootstrap")
    assert len(message.splitlines()) <= 24


@parametrize_cases("method, fault", **expand_methods(RARE_FAULTS))
def test_check_detects_rare_fault(method, fault):
    for seed in range(2):
        learn = make_learner(method, fault.edits, seed=seed)
        assert "should write" in get_failure_message(learn, method)


def find_wrong_steps(call, method):
    """Return the numbers, from 1, of the steps after which the learner's table was wrong."""
    q = make_table(3, 4)
    wrong_steps = []
    for number, step in enumerate(call.log, start=1):
        next_row = None if step.terminated else q[step.next_state]
        # Truncation hides Sarsa's last choice, so there any action may be correct.
        next_actions = [call.log[number].action] if number < len(call.log) else range(4)
        targets = [
            compute_target(method, step.reward, next_row, action, step.gamma, call.epsilon)
            for action in next_actions
        ]
        _, target = min((abs(target - step.target), target) for target in targets)
        update(q, step.state, step.action, target, alpha=step.alpha)
        if any(abs(step.table[s][a] - q[s][a]) >= 1e-3 for s, a in product(range(3), range(4))):
            wrong_steps.append(number)
    return wrong_steps


Failure = namedtuple("Failure", "message log first_wrong_step")


@pytest.fixture(scope="module")
def failures():
    """For each common fault that corrupts the table: check's message, and the learner's own log."""
    results = []
    for method, fault in COMMON_FAULT_CASES.values():
        for seed in range(3):
            calls = []
            learn = make_learner(method, fault.edits, seed=seed, calls=calls)
            message = get_failure_message(learn, method)
            if not message.startswith("q["):  # the fault is in action selection, not in the table
                break
            for call in reversed(calls):  # the message is about the last call with a wrong table
                wrong_steps = find_wrong_steps(call, method)
                if len(call.log) in wrong_steps:
                    results.append(Failure(message, call.log, wrong_steps[0]))
                    break
    assert len(results) > 150
    return results


def parse_expected_updates(message):
    """Return what the message says that each step should read and write, by step number."""
    matches = re.findall(r"step (\d+):.*\n +should read (.*)\n +should write (.*)", message)
    return {int(number): (source, arithmetic) for number, source, arithmetic in matches}


def parse_numbers(text):
    return [float(number) for number in re.findall(r"-?\d[\d.e-]*", text)]


def test_check_usually_explains_first_wrong_step(failures):
    explained = [case.first_wrong_step in parse_expected_updates(case.message) for case in failures]
    assert fmean(explained) >= 0.95


def test_check_shrinks_failing_trials(failures):
    assert fmean(len(case.log) for case in failures) <= 3.5


def test_check_lists_actual_transitions(failures):
    for case in failures:
        lines = re.findall(r"(?m)^step .*", case.message)
        assert lines
        for line in lines:
            number, *fields = parse_numbers(line)
            step = case.log[int(number) - 1]
            assert fields == [step.state, step.action, step.reward, step.next_state]
            assert ("terminated" in line) == step.terminated
            assert ("truncated" in line) == step.truncated
            assert ("self-transition" in line) == (step.next_state == step.state)


def test_check_reports_actual_value(failures):
    cases = [case for case in failures if "no such entry" not in case.message]
    assert cases
    for case in cases:
        state, action, _, actual, *_ = parse_numbers(case.message)
        assert actual == pytest.approx(case.log[-1].table[int(state)][int(action)], abs=1e-4)


def test_check_reports_actual_next_row(failures):
    for message, log, number in failures:
        source, _ = parse_expected_updates(message).get(number, ("", ""))
        if "[" in source and number > 1:
            previous, step = log[number - 2 : number]
            assert parse_numbers(source)[:4] == pytest.approx(
                previous.table[step.next_state], abs=1e-3
            )


def test_check_reports_correct_arithmetic(failures):
    for case in failures:
        for _, arithmetic in parse_expected_updates(case.message).values():
            old, alpha, reward, gamma, next_value, subtracted, new = parse_numbers(arithmetic)
            assert subtracted == old
            assert new == pytest.approx(old + alpha * (reward + gamma * next_value - old), abs=1e-4)


@parametrize_cases(
    "result",
    none="None",
    table_second="returns, q",
    string_states="defaultdict(q.default_factory, {str(state): q[state] for state in q})",
    letter_actions="{state: defaultdict(float, zip('URDL', q[state])) for state in q}",
    data_frame="import_pandas().DataFrame([q[state] for state in range(3)])",
    square_data_frame="import_pandas().DataFrame([q[state] for state in range(4)])",
)
def test_check_explains_unreadable_result(result):
    learn = make_learner("sarsa", replace_result(result))
    first_line, second_line, *_ = get_failure_message(learn, "sarsa").splitlines()
    assert "no such entry" in first_line
    assert "first in a tuple" in second_line
    assert "q[state][action]" in second_line


def make_learner_with_epsilon(actual_epsilon):
    """Explore with actual_epsilon where check passes 0.6, using low-discrepancy samples."""
    samples = count(0, sqrt(2))

    def choose_quasi_randomly(row, epsilon, rng):
        sample = next(samples) % 1
        if epsilon and sample < actual_epsilon:
            return int(sample / actual_epsilon * 4)
        return row.index(max(row))

    return make_learner("sarsa", policy=choose_quasi_randomly)


def test_check_tolerates_four_standard_deviations():
    assert check(make_learner_with_epsilon(0.66), "sarsa")


@pytest.mark.parametrize("actual_epsilon", [0.45, 0.75])
def test_check_rejects_wrong_epsilon(actual_epsilon):
    assert "15%" in get_failure_message(make_learner_with_epsilon(actual_epsilon), "sarsa")


@parametrize_cases(
    "error",
    missing_attribute=AttributeError("nA"),
    division_by_zero=ZeroDivisionError(),
    failed_assertion=AssertionError(),
    four_value_step=ValueError("too many values to unpack"),
)
def test_check_reports_learner_exception(error):
    def learn(env, episodes, alpha, gamma, epsilon):
        raise error

    with pytest.raises(AssertionError, match=r"(?s)truncated, info.*episodes=1") as caught:
        check(learn, "q-learning")
    assert caught.value.__cause__ is error
    assert repr(error) in str(caught.value)


@parametrize_cases(
    "edits",
    episodes_last={"episodes, alpha, gamma, epsilon,": "alpha, gamma, epsilon, episodes,"},
    gamma_first={"alpha, gamma,": "gamma, alpha,"},
)
def test_check_reports_argument_order(edits):
    message = get_failure_message(make_learner("sarsa", edits), "sarsa")
    assert re.search(r"learn\(env, episodes=\d+, alpha=.*, gamma=.*, epsilon=.*\)", message)


# ---- Rendering and the command line ----


def test_render_marks_ties_and_reachable_cells():
    lake = frozen_lake("SFH\nFGF", slippery=False)
    assert render(lake, solve(lake, gamma=0.5)) == "[+][v] H\n[>][G] <"


@skip_under_mutmut
@parametrize_cases(
    "arguments, expected",
    default_cliff=("", "-13.00"),
    lake_defaults=("lake", "episodes 1000, runs 1, alpha 0.1, gamma 0.99, epsilon 1.0, seed 0"),
    world_name=("lake --episodes 1", "lake: "),
    discounting=("lake --epsilon 0 --episodes 1", "expected discounted return"),
    world_spelling=("'Slippery Lake' --episodes 1", "0.5420"),
    several_runs=("slippery-lake --runs 10 --episodes 50", "runs 10"),
    low_returns=("--epsilon 1 --episodes 10", "epsilon 1.0"),
    greedy_loop=("--episodes 1 --runs 2 --gamma 0", "path loops"),
    help=("--help", "slippery-lake"),
)
def test_command_output_fits_80_columns(arguments, expected):
    result = run_python("tdref.py", *shlex.split(arguments))
    assert (result.returncode, result.stderr) == (0, "")
    assert expected in result.stdout
    assert max(len(line) for line in result.stdout.splitlines()) <= 80


@skip_under_mutmut
def test_command_averages_successive_seeds():
    output = run_python("tdref.py", "--runs", "2", "--seed", "7", "--episodes", "50").stdout
    curve, returns = [line.split()[1:] for line in output.splitlines() if line.startswith("sarsa ")]
    runs = [
        train(cliff_world(), "sarsa", episodes=50, alpha=0.5, gamma=1, epsilon=0.1, seed=seed)
        for seed in (7, 8)
    ]
    mean_return = fmean(evaluate(cliff_world(), run.q, gamma=1, epsilon=0.1) for run in runs)
    assert f"\nsarsa\n{render(cliff_world(), runs[0].q)}\n" in output
    assert float(curve[0]) == round(fmean(runs[0].returns[:5] + runs[1].returns[:5]))
    assert float(returns[-2]) == pytest.approx(mean_return, rel=1e-3)


@skip_under_mutmut
@pytest.mark.parametrize("arguments", ["maze", "--alpha 2", "--epsilon x", "--runs 0", "--seed -1"])
def test_command_error_is_one_line(arguments):
    result = run_python("-O", "tdref.py", *arguments.split())  # -O would remove an assert
    assert (result.returncode, result.stdout) == (2, "")
    [line] = result.stderr.splitlines()
    for word in arguments.split():
        assert word.removeprefix("--") in line


@skip_under_mutmut
@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_command_shows_progress_until_interrupted():
    reader, writer = os.openpty()
    # A shell makes its background jobs ignore SIGINT, and the child would inherit that.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    command = [sys.executable, "tdref.py", "--runs=300"]
    process = subprocess.Popen(command, cwd=TEST_DIRECTORY, stderr=writer)
    signal.signal(signal.SIGINT, previous_handler)
    output = b""
    try:
        while b"interrupted" not in output and select([reader], [], [], 30)[0]:  # 30 s timeout
            if not output:
                process.send_signal(signal.SIGINT)
            output += os.read(reader, 1000)
        assert process.wait(timeout=30) == 130
    finally:
        process.kill()
    os.close(reader)
    os.close(writer)
    assert b"run 1 of 300" in output
    assert b"Traceback" not in output
    assert b"\033" not in output


# ---- Published claims ----


def test_cliff_solutions_match_known_values():
    optimal = solve(cliff_world(), gamma=1)
    assert optimal[36] == [-13, -113, -14, -14]
    assert optimal[37:] == make_table(11, 4)  # the agent never acts on the cliff or at the goal
    row = solve(cliff_world(), gamma=1, epsilon=0.1)[36]
    assert [round(value, 6) for value in row] == [-17.950921, -120.707677, -21.707677, -21.707677]


def test_cliff_returns_match_known_values():
    cliff = cliff_world()
    optimal = solve(cliff, gamma=1)
    assert round(evaluate(cliff, optimal, gamma=1, epsilon=0.1), 6) == -50.800048
    assert round(evaluate(cliff, optimal, gamma=1, epsilon=1), 4) == -65375.1304


def test_cliff_path_lengthens_with_epsilon():
    cliff = cliff_world()
    for epsilon, length in (0.005, 13), (0.01, 15), (0.1, 15), (0.2, 17):
        assert evaluate(cliff, solve(cliff, gamma=1, epsilon=epsilon), gamma=1) == approx(-length)


def test_slippery_lake_matches_known_values():
    lake = frozen_lake(slippery=True)
    assert round(max(solve(lake, gamma=0.99)[0]), 6) == 0.542026
    assert evaluate(lake, solve(lake, gamma=1), gamma=1) == approx(14 / 17)


@pytest.mark.parametrize("gamma, probability", [(0.99, 0.74), (1, 0.53)])
def test_time_limit_reduces_lake_success(gamma, probability):
    lake = frozen_lake(slippery=True)
    q = solve(lake, gamma=gamma)
    run = train(
        lake, "sarsa", episodes=5000, alpha=0, gamma=1, epsilon=0, seed=0, q=q, max_steps=100
    )
    assert is_within_binomial_tolerance(probability, sum(run.returns), 5000)


FIGURE_6_3 = {  # the mean return of the first 100 episodes, by method and alpha
    "q-learning": {0.1: -150, 0.5: -81, 1: -74.5},
    "sarsa": {0.1: -140, 0.5: -71.5, 1: -72},
    "expected-sarsa": {0.1: -135, 0.5: -56.5, 1: -44},
}


@parametrize_method
@pytest.mark.parametrize("alpha", [0.1, 0.5, 1])
def test_cliff_reproduces_figure_6_3(method, alpha):
    cliff = cliff_world()
    arguments = dict(episodes=100, alpha=alpha, gamma=1, epsilon=0.1)
    means = [fmean(train(cliff, method, seed=seed, **arguments).returns) for seed in range(20)]
    tolerance = 1 + 3 * stdev(means) / sqrt(len(means))  # the plot's resolution is about 1
    assert tolerance < 10
    assert abs(fmean(means) - FIGURE_6_3[method][alpha]) < tolerance


def test_sarsa_path_lengths_match_documentation():
    cliff = cliff_world()
    length_counts = Counter()
    for seed in range(40):
        q = train(cliff, "sarsa", episodes=500, alpha=0.5, gamma=1, epsilon=0.1, seed=seed).q
        greedy_run = train_with_defaults(cliff, alpha=0, epsilon=0, seed=0, q=q, max_steps=100)
        length_counts[greedy_run.lengths[0]] += 1
    assert length_counts[17] / 40 == pytest.approx(3 / 4, abs=0.2)
    assert length_counts[100] / 40 == pytest.approx(1 / 6, abs=0.15)


def test_lake_runs_reproduce_slides_policy():
    policy = {0: 1, 1: 2, 2: 1, 3: 0, 4: 1, 6: 1, 8: 2, 9: 2, 10: 1, 13: 2, 14: 2}
    lake = frozen_lake(slippery=False)
    arguments = dict(episodes=1000, alpha=0.1, gamma=0.99, epsilon=1)
    matches = []
    for seed in range(40):
        q = train(lake, "expected-sarsa", seed=seed, **arguments).q
        assert evaluate(lake, q, gamma=0.99) == approx(0.99**5)
        matches.append(all(greedy_actions(q[state]) == [policy[state]] for state in policy))
    assert fmean(matches) == pytest.approx(3 / 5, abs=0.2)


# ---- The documents ----

DOCUMENT_TITLES = {"README.md": "# tdref\n", "worked_examples.md": "# Worked examples\n"}


def read_document(name):
    """Beside a copy of this file, the document may be absent, or be another project's README."""
    path = TEST_DIRECTORY / name
    if not path.exists() or not path.read_text().startswith(DOCUMENT_TITLES[name]):
        pytest.skip(f"needs tdref's {name}")
    return path.read_text()


def read_after_heading(name, heading):
    _, text = read_document(name).split(f"# {heading}\n")
    return text


def extract_code_block(name, heading, language):
    """Return the first block in this language after the heading."""
    return re.search(f"```{language}\n(.*?)```", read_after_heading(name, heading), re.DOTALL)[1]


def execute_source(source):
    """Run the source as a module, and return its namespace."""
    namespace = {"__name__": "copy"}
    exec(source, namespace)
    return namespace


def assert_doctests_pass(text, namespace):
    examples = doctest.DocTestParser().get_doctest(text, namespace, "examples", None, 0)
    result = doctest.DocTestRunner().run(examples)
    assert result.attempted > 0
    assert result.failed == 0


@pytest.mark.parametrize("name", DOCUMENT_TITLES)
def test_document_doctests_pass(name):
    assert_doctests_pass(read_document(name), {})


def test_recipes_run_in_empty_namespace(subtests):
    recipes = read_after_heading("worked_examples.md", "Coursework recipes").split("\n### ")
    doctest_recipes = [recipe for recipe in recipes if ">>>" in recipe]  # scripts have own tests
    assert doctest_recipes
    for recipe in doctest_recipes:
        with subtests.test(recipe.splitlines()[0]):
            assert_doctests_pass(recipe, {})


@skip_under_mutmut
def test_command_output_matches_readme():
    expected = extract_code_block("README.md", "Check the numbers", "text")
    output = run_python("tdref.py").stdout
    assert output[output.index("mean return") :] == expected


def test_taxi_recipe_finds_optimal_return(capsys):
    import_gymnasium()
    execute_source(extract_code_block("README.md", "Use it with Gymnasium", "python"))
    assert capsys.readouterr().out.split() == ["7.90", "7.93"]


def test_slides_recipe_output_matches_document(capsys):
    import_gymnasium()
    heading = "Grading the slides' run on Gymnasium"
    execute_source(extract_code_block("worked_examples.md", heading, "python"))
    assert capsys.readouterr().out == extract_code_block("worked_examples.md", heading, "text")


def test_cliff_figure_has_labelled_curves(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib").use("agg")  # so that no window opens
    monkeypatch.chdir(tmp_path)
    source = extract_code_block("worked_examples.md", "The cliff figure", "python")
    plt = execute_source(source)["plt"]
    axes = plt.gca()
    plt.close()
    assert (tmp_path / "cliff.png").exists()
    assert axes.get_ylim() == (-100, 0)
    assert axes.get_xlabel()
    assert axes.get_ylabel()
    assert [text.get_text() for text in axes.get_legend().get_texts()] == METHODS
    q_learning, sarsa, expected_sarsa = [line.get_ydata()[-300:] for line in axes.get_lines()]
    assert max(q_learning) < min(sarsa)
    assert fmean(sarsa) < fmean(expected_sarsa)


def compute_example_update(method, terminated, edits):
    """Apply an edited learner to the transition under "I got a different number"."""
    env = make_stub_env(step=(1, 6 if terminated else 4, terminated, True, {}))
    edits = edits | {"defaultdict(lambda: [0.0] * 4)": "[[0, 0, 1], [-6, -2, -10, -2]]"}
    actions = iter([2, 0, 0])
    learn = make_learner(method, edits, policy=lambda row, epsilon, rng: next(actions))
    q, _ = learn(env, episodes=1, alpha=0.1, gamma=0.9, epsilon=0.3)
    return q[0][2]


@parametrize_method
@parametrize_cases(
    "heading, terminated",
    truncated=("A truncated transition", False),
    terminated=("A terminated transition", True),
)
def test_fault_table_is_correct_and_unambiguous(heading, terminated, method):
    section = read_after_heading("worked_examples.md", heading).split("\n#")[0]
    _, _, *lines = [line for line in section.splitlines() if line.startswith("|")]
    correct = compute_example_update(method, terminated, {})
    listed_values = []
    for line in lines:
        *cells, name = [cell.strip() for cell in line.strip("|").split("|")]
        edits = {} if name == "**correct**" else UPDATE_FAULTS[name].edits
        listed = cells[METHODS.index(method)]
        actual = compute_example_update(method, terminated, edits)
        assert actual == approx(float(listed) if listed else correct), name
        if listed:
            listed_values.append(listed)
    assert len(listed_values) > 2
    assert len(set(listed_values)) == len(listed_values)


@parametrize_method
@parametrize_cases("terminated", truncated=False, terminated=True)
def test_integer_array_drops_fraction_of_example(terminated, method):
    edits = {"returns = []": "returns = []; q = import_numpy().array([[0, 0, 1, 0], q[1]])"}
    assert compute_example_update(method, terminated, edits) in (0, 1)


def read_homework():
    return extract_code_block("worked_examples.md", "A homework file", "python")


def test_homework_ranks_q_learning_lowest():
    lines = run_python("-I", "-S", "-c", read_homework()).stdout.splitlines()
    returns = {line.split()[0]: float(line.split()[-1]) for line in lines}
    assert list(returns) == METHODS
    assert returns["q-learning"] + 15 < min(returns["sarsa"], returns["expected-sarsa"])


@parametrize_method
@pytest.mark.filterwarnings("error")
def test_homework_passes_check(method):
    random.seed(0)
    assert check(partial(execute_source(read_homework())["learn"], method=method.title()), method)


def test_homework_cliff_matches_tdref():
    env = execute_source(read_homework())["Cliff"]()
    cliff = cliff_world()
    assert env.reset() == cliff.reset()
    for state, action in product(range(37), range(4)):
        env.state = state
        assert [(1, *env.step(action)[:3])] == cliff.P[state][action]


def test_homework_table_can_be_pickled():
    q, _ = execute_source(read_homework())["learn"](cliff_world(), 1, 0.1, 1, 0.1)
    assert pickle.loads(pickle.dumps(q)) == q


def test_homework_rejects_unknown_method():
    learn = execute_source(read_homework())["learn"]
    with pytest.raises(ValueError, match="method"):
        learn(cliff_world(), 1, 0.1, 1, 0.1, method="td")


@parametrize_cases(
    "make_env",
    slippery_lake=lambda: frozen_lake("SG", slippery=True),
    blackjack=lambda: import_gymnasium().make("Blackjack-v1"),
)
def test_homework_is_reproducible(make_env):
    learn = execute_source(read_homework())["learn"]
    env = make_env()
    results = []
    for _ in range(2):
        random.seed(0)
        env.reset(seed=0)
        results.append(learn(env, 50, 0.1, 1, 0.1))
    assert results[0] == results[1]


# ---- Copying the file ----

SOURCE = Path(tdref.__file__).read_text()


def train_with_copy(namespace):
    return namespace["train"](
        namespace["cliff_world"](), "sarsa", episodes=9, seed=0, **HYPERPARAMETERS
    )


def remove_check_lines(source):
    return re.sub(r"(?m)^ +_check.*\n", "", source)


@skip_under_mutmut
def test_ascii_copy_needs_only_standard_library(tmp_path):
    (tmp_path / "tdref.py").write_text(SOURCE, encoding="ascii")
    result = run_python("-S", "tdref.py", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout == run_python("tdref.py").stdout


@skip_under_mutmut
def test_copy_without_checks_trains_identically():
    namespace = execute_source(remove_check_lines(SOURCE))
    assert train_with_copy(namespace) == train_with_copy(vars(tdref))


@skip_under_mutmut
def test_core_functions_pass_doctests_alone():
    namespace = execute_source(remove_check_lines(SOURCE).split("# ==== Training")[0])
    functions = [namespace[name] for name in tdref.__all__ if name in namespace]
    assert len(functions) == 9
    for function in functions:
        assert_doctests_pass(function.__doc__, dict(namespace))


@skip_under_mutmut
def test_shortened_copy_defines_all_used_names():
    markers = list(re.finditer("(?m)^# ----", SOURCE))
    assert len(markers) == 3
    for marker in markers:
        source = SOURCE[: marker.start()]
        used = {node.id for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)}
        assert used & vars(tdref).keys() <= execute_source(source).keys()


@skip_under_mutmut
def test_exports_match_public_definitions():
    defined = re.findall(r"(?m)^(?:def|class|type) ([^_]\w*)", SOURCE)
    assert sorted(tdref.__all__) == sorted(defined)


@skip_under_mutmut
@pytest.mark.parametrize("function", [train, replay, solve, evaluate, check, World])
def test_docstring_lists_every_parameter(function):
    for name in inspect.signature(function).parameters:
        assert re.search(f"(?m)^{name}  ", inspect.getdoc(function))


@skip_under_mutmut
@parametrize_cases("variables", without_file={}, with_file={"__file__": "tdref.py"})
def test_notebook_cell_does_not_run_command(variables, capsys):
    exec(compile(SOURCE, "<cell>", "exec"), {"__name__": "__main__", **variables})
    assert capsys.readouterr() == ("", "")


@skip_under_mutmut
def test_pasted_copy_tolerates_common_variable_names():
    namespace = execute_source(SOURCE)
    namespace.update(index=0, floor=0, product=0, prod=0, numbers=0, random=0)
    assert train_with_copy(namespace) == train_with_copy(vars(tdref))
