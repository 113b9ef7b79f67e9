"""The specification of tdref: what must hold, stated mostly as Hypothesis properties.

It covers the invariants, the core functions, training, the cliff and replay, in that order.
To run it, put tdref.py beside it, install pytest and Hypothesis, and run pytest.
"""

import random
from collections import Counter
from copy import deepcopy
from fractions import Fraction
from functools import partial
from itertools import product
from math import inf, sqrt
from statistics import fmean, stdev

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tdref import (
    World,
    choose_action,
    cliff_world,
    expected_sarsa_target,
    expected_value,
    frozen_lake,
    greedy_actions,
    make_table,
    policy_weights,
    q_learning_target,
    replay,
    sarsa_target,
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
# The last two tests are the thesis: Expected Sarsa's target is never above Q-learning's, and it is
# lower exactly when exploration can take a worse action.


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
    assert make_table(n_states, n_actions) == make_table(n_states, n_actions, initial=0)


@given(st.integers(1, 4), st.integers(1, 4))
def test_new_table_has_no_aliased_rows(n_states, n_actions):
    q = make_table(n_states, n_actions)
    assert len({id(row) for row in q}) == n_states


@given(rows)
@example([-1, -3, -2])
@example([inf, -inf, inf])
@example([0.3, 0.1 + 0.2])  # these floats differ by 6e-17, so they do not tie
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
@example([2, 1], Fraction(1, 1000))  # a small weight still counts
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
@example(1, [2], 0)  # gamma 0
def test_q_learning_target_maximizes_sarsa_targets(reward, row, gamma):
    sarsa_targets = [sarsa_target(reward, row, action, gamma=gamma) for action in range(len(row))]
    assert q_learning_target(reward, row, gamma=gamma) == max(sarsa_targets)


@given(values, rows, open_unit_interval, unit_interval)
@example(1, [2], 0, 1)  # gamma 0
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


# ---- Training ----

HYPERPARAMETERS = dict(alpha=0.25, gamma=0.5, epsilon=0.125)
approx = partial(pytest.approx, rel=1e-9, abs=1e-9)
epsilons = st.sampled_from([0, Fraction(1, 10), Fraction(1, 2), 1])
step_limits = st.sampled_from([None, 1, 2, 3])


@st.composite
def draw_model(
    draw,
    always_terminates=False,
    rewards=(-3, -1, 0, Fraction(1, 10), 2),
    max_outcomes=2,
    min_states=1,
    max_states=4,
):
    """Draw a model in Fractions: P[state][action] lists the outcomes that World samples from."""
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


def make_transition(method, *fields):
    """Keep the fifth field, next_action, only for Sarsa."""
    return fields if method == "sarsa" else fields[:4]


def train_with_defaults(world=None, method="sarsa", **overrides):
    world = world or make_single_state_world((1, True), (2, True))
    return train(world, method, **{"episodes": 1, **HYPERPARAMETERS, **overrides})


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


@given(draw_model_and_table(always_terminates=True), seeds, methods, step_limits, step_limits)
def test_run_contains_table_returns_and_lengths(case, seed, method, time_limit, max_steps):
    P, q = case
    world = RecordingWorld(World(P, 0), time_limit or inf)
    run = train(world, method, episodes=4, seed=seed, q=q, max_steps=max_steps, **HYPERPARAMETERS)
    returns = [sum(reward for _, _, reward, _ in episode) for episode in world.episodes]
    assert run.q is q
    assert run.returns == approx(returns)
    assert run.lengths == [len(episode) for episode in world.episodes]


@pytest.mark.parametrize("method", METHODS)
@given(rows, unit_interval, seeds)
@example([1, 0], Fraction(1, 2), 0)
@settings(max_examples=10)
def test_train_action_frequencies_match_weights(method, row, epsilon, seed):
    world = RecordingWorld(make_single_state_world(*[(-1, False)] * len(row)), time_limit=2)
    q = [[float(value) for value in row]]
    train(world, method, episodes=1000, alpha=0, gamma=1, epsilon=epsilon, seed=seed, q=q)
    for step_index in 0, 1:  # Sarsa's later actions come from next_action, unlike its first
        steps = [episode[step_index] for episode in world.episodes]
        counts = Counter(action for _, action, _, _ in steps)
        for action, weight in enumerate(policy_weights(row, epsilon=epsilon)):
            assert is_within_binomial_tolerance(weight, counts[action], 1000)


@given(methods)
def test_only_sarsa_chooses_before_update(method):
    world = RecordingWorld(make_single_state_world((-10, False), (0, True)))
    train(world, method, episodes=1, alpha=1, gamma=0.5, epsilon=0, q=[[1, 0]])
    actions = [action for _, action, _, _ in world.episodes[0]]
    # The first update makes action 0 worse than action 1, but Sarsa has already chosen it again.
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


@given(st.booleans())
def test_sarsa_explores_on_truncation(env_truncates):
    bandit = make_single_state_world((1, False), (1, False))
    world = RecordingWorld(bandit, time_limit=1 if env_truncates else inf)
    max_steps = None if env_truncates else 1
    arguments = dict(episodes=1, alpha=1, gamma=0.5, epsilon=1, max_steps=max_steps)
    tables = [train(world, "sarsa", seed=seed, q=[[8, -8]], **arguments).q for seed in range(50)]
    assert [[1 + 0.5 * -8, -8]] in tables  # some run bootstraps from the non-greedy action


@given(st.lists(unit_interval, min_size=1, max_size=5))
def test_alpha_schedule_receives_episode_index(alphas):
    world = make_single_state_world((8, True))
    run = train_with_defaults(world, episodes=len(alphas), alpha=lambda episode: alphas[episode])
    td_error = 8
    for alpha in alphas:
        td_error *= 1 - alpha
    assert run.q == [[approx(8 - td_error)]]


@given(st.lists(st.sampled_from([0, 1]), min_size=1, max_size=5), methods)
def test_epsilon_schedule_receives_episode_index(schedule, method):
    world = make_single_state_world((0, False), (-1, False))  # only exploration takes action 1
    arguments = dict(episodes=len(schedule), alpha=0, gamma=1, seed=0, q=[[1, 0]], max_steps=50)
    run = train(world, method, epsilon=lambda episode: schedule[episode], **arguments)
    has_explored = [episode_return < 0 for episode_return in run.returns]
    assert has_explored == [epsilon == 1 for epsilon in schedule]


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


@given(seeds, methods)
def test_env_samples_differ_between_episodes(seed, method):
    coin = World([[[(0.5, 0, 0, True), (0.5, 0, 1, True)]]], 0)
    assert set(train_with_defaults(coin, method, episodes=50, seed=seed).returns) == {0, 1}


# ---- The cliff ----
# From Example 6.6 and Figure 6.3 of Sutton and Barto's Reinforcement Learning: An Introduction.

CLIFF_START = 36  # the grid has 4 rows of 12 states, and its last row is start, cliff, goal
CLIFF_GOAL = 47
CLIFF_PAIRS = list(product(range(CLIFF_START + 1), range(4)))  # each (state, action) of the agent


@given(st.sampled_from(CLIFF_PAIRS))
@settings(max_examples=len(CLIFF_PAIRS))
def test_cliff_fall_restarts_and_only_goal_terminates(pair):
    state, action = pair
    dy, dx = [(-1, 0), (0, 1), (1, 0), (0, -1)][action]  # up, right, down, left
    y, x = state // 12 + dy, state % 12 + dx
    cell = 12 * y + x if y in range(4) and x in range(12) else state
    [(_, next_state, reward, terminated)] = cliff_world().P[state][action]
    is_fall = CLIFF_START < cell < CLIFF_GOAL
    assert next_state == (CLIFF_START if is_fall else cell)
    assert reward == (-100 if is_fall else -1)
    assert terminated == (cell == CLIFF_GOAL)


def sweep_cliff(method, pairs, initial):
    """Update every pair 100 times at alpha 1, gamma 1 and epsilon 0.1, and return the table."""
    P = cliff_world().P
    q = make_table(48, 4, float(initial))
    for state, action in pairs * 100:
        [(_, next_state, reward, terminated)] = P[state][action]
        next_row = None if terminated else q[next_state]
        update(q, state, action, compute_target(method, reward, next_row, None, 1, 0.1), alpha=1)
    return q


@given(st.permutations(CLIFF_PAIRS), values)
@settings(max_examples=10)
def test_q_learning_converges_to_shortest_path(pairs, initial):
    q = sweep_cliff("q-learning", pairs, initial)
    assert q[CLIFF_START] == [-13, -113, -14, -14]
    assert greedy_actions(q[24]) == [1]  # above the start, go right along the edge


@given(st.permutations(CLIFF_PAIRS), values)
@settings(max_examples=10)
def test_expected_sarsa_converges_to_safer_path(pairs, initial):
    q = sweep_cliff("expected-sarsa", pairs, initial)
    # The best epsilon-greedy policy's values, from solve(cliff_world(), gamma=1, epsilon=0.1)
    assert q[CLIFF_START] == pytest.approx([-17.950921, -120.707677, -21.707677, -21.707677])
    assert greedy_actions(q[24]) == [0]  # above the start, go up, away from the edge


FIGURE_6_3 = {  # the mean return of the first 100 episodes, by method and alpha
    "q-learning": {0.1: -150, 0.5: -81, 1: -74.5},
    "sarsa": {0.1: -140, 0.5: -71.5, 1: -72},
    "expected-sarsa": {0.1: -135, 0.5: -56.5, 1: -44},
}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("alpha", [0.1, 0.5, 1])
def test_cliff_reproduces_figure_6_3(method, alpha):
    cliff = cliff_world()
    arguments = dict(episodes=100, alpha=alpha, gamma=1, epsilon=0.1)
    means = [fmean(train(cliff, method, seed=seed, **arguments).returns) for seed in range(20)]
    tolerance = 1 + 3 * stdev(means) / sqrt(len(means))  # the plot's resolution is about 1
    assert tolerance < 10
    assert abs(fmean(means) - FIGURE_6_3[method][alpha]) < tolerance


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


@given(values, values, methods)
def test_steps_record_next_value_before_each_update(old, reward, method):
    self_transition = make_transition(method, 0, 0, reward, 0, 0)
    steps = replay([[old]], [self_transition] * 2, method, alpha=1, gamma=1, epsilon=Fraction(0))
    next_values = [step.terms[1] for step in steps]  # terms is (reward, future, alpha, gamma)
    assert next_values == [old, reward + old]


@given(st.floats(-1e6, 1e6))
def test_step_prints_floats_to_twelve_digits(reward):
    [step] = replay([[0]], [(0, 0, reward, None)], "q-learning", alpha=1, gamma=1)
    printed_value = float(str(step).split()[-1])
    assert printed_value == pytest.approx(reward, rel=1e-11, abs=0)
