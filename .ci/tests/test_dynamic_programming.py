"""solve and evaluate, against an exact oracle and known values."""

import random
from collections import Counter
from fractions import Fraction
from functools import partial
from itertools import pairwise, permutations, product
from math import inf

import pytest
from hypothesis import assume, example, given, settings
from hypothesis import strategies as st

from helpers import TERMINATING_OUTCOMES, import_gymnasium, make_two_row_cliff, parametrize_cases
from tdref import (
    World,
    cliff_world,
    evaluate,
    expected_sarsa_target,
    expected_value,
    frozen_lake,
    greedy_actions,
    make_table,
    policy_weights,
    replay,
    solve,
)
from test_tdref import (
    approx,
    draw_model,
    draw_model_and_table,
    epsilons,
    methods,
    open_unit_interval,
    seeds,
    unit_interval,
    values,
)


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
def draw_looping_model_and_table(draw):
    """Draw a model with many self-transitions of reward 0, and a table with many ties."""
    P = draw(draw_model(rewards=(0, 0, 0, -1, 1), min_states=3, max_states=9))
    for state, actions in enumerate(P):
        if draw(st.booleans()):
            actions.insert(0, [(1, state, 0, False)])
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
    q = solve(World(P, 0), gamma=1)
    assert q == [[0, 0, -5], [-1]]
    with pytest.raises(ValueError, match="loop"):  # the tie makes the greedy return undefined
        evaluate(World(P, 0), q, gamma=1)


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


def assert_bellman_equations_hold(P, gamma, epsilon):
    q = solve(World(P, 0), gamma=gamma, epsilon=epsilon)
    get_target = partial(expected_sarsa_target, gamma=gamma, epsilon=epsilon)
    for state, actions in enumerate(P):
        mean_targets = [
            sum(
                probability * get_target(reward, None if terminated else q[next_state])
                for probability, next_state, reward, terminated in outcomes
            )
            for outcomes in actions
        ]
        assert q[state] == approx(mean_targets)
        assert -inf not in q[state]  # it would satisfy the equations too


@given(draw_model() | seeds.map(make_random_model), open_unit_interval | st.just(0), epsilons)
def test_solution_is_fixed_point_of_target(P, gamma, epsilon):
    assert_bellman_equations_hold(P, gamma, epsilon)


def make_corridor(length, actions):
    """Each action gives the probability of each displacement. The right end terminates."""

    def make_outcomes(state, probabilities):
        return [
            (probability, max(state + dx, 0), -1, state + dx >= length)
            for dx, probability in probabilities.items()
        ]

    return [[make_outcomes(state, action) for action in actions] for state in range(length)]


@pytest.mark.parametrize("epsilon", [0, 0.1])
@parametrize_cases(
    "actions",
    slips_backward=[{-1: 0.9, 1: 0.1}, {1: 0.9, -1: 0.1}],
    slips_two_states=[{-1: 0.9, 2: 0.1}, {1: 0.9, -2: 0.1}],
    only_slip_jumps=[{-2: 0.45, -1: 0.46, 2: 0.09}, {1: 0.95, -2: 0.05}],
    worse_action_advances_more_often=[{1: 0.3, -1: 0.7}, {1: 0.25, 0: 0.75}],
)
def test_solve_handles_long_slippery_corridor(actions, epsilon):
    for order in permutations(actions):
        assert_bellman_equations_hold(make_corridor(2000, order), 1, epsilon)


def test_slippery_corridor_matches_known_values():
    world = World(make_corridor(324, [{-1: 0.9, 1: 0.1}, {1: 0.9, -1: 0.1}]), 0)
    assert [round(value, 2) for value in solve(world, gamma=1)[0]] == [-405.73, -404.84]


@pytest.mark.parametrize("directions", ["^>v<", "<v>^"])
def test_solve_handles_long_slippery_grid(directions):
    """The grid is 200x10, and its last cell is terminal. A slip goes in any other direction."""

    def make_outcomes(y, x, intended_arrow):
        for arrow, (dy, dx) in {"^": (-1, 0), ">": (0, 1), "v": (1, 0), "<": (0, -1)}.items():
            next_state = 10 * min(max(y + dy, 0), 199) + min(max(x + dx, 0), 9)
            yield 0.95 if arrow == intended_arrow else 0.05 / 3, next_state, -1, next_state == 1999

    cells = product(range(200), range(10))
    P = [[list(make_outcomes(y, x, arrow)) for arrow in directions] for y, x in cells]
    assert_bellman_equations_hold(P, 1, 0)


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


def test_solve_finds_small_gains_under_heavy_exploration():
    """A better greedy action changes a state's value by only 1 - epsilon times its advantage."""
    cliff = cliff_world(["." * 42, "." * 42, "S" + "C" * 40 + "G"])
    solution = solve(cliff, gamma=1, epsilon=0.99)
    expected = expected_value(solution[cliff.start], epsilon=0.99)
    assert evaluate(cliff, solution, gamma=1, epsilon=0.99) == approx(expected)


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
