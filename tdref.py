"""Tabular TD control: Q-learning, Expected Sarsa and Sarsa.

An agent takes an action in a state, and the environment returns a reward and a next state. These
four values are a transition. An episode is terminated when it reaches a terminal state, after which
no reward follows. It is truncated when a time limit stops it first.

The table q has one row of action values for each state, so q[state][action] is Q(s, a). After each
transition, one action value moves toward a new estimate, the TD target. next_row is q[next_state]:

    q[state][action] += alpha * (target - q[state][action])

    Q-learning       target = reward + gamma * max(next_row)
    Expected Sarsa   target = reward + gamma * expected_value(next_row)
    Sarsa            target = reward + gamma * next_row[next_action]
    terminated       target = reward    (next_row is None)

The difference target - q[state][action] is the TD error. Using next_row in the target is called
bootstrapping. Each method bootstraps on truncation, but not on termination.

    alpha     the step size, or learning rate: the fraction of the TD error that an update adds
    gamma     the discount factor: the weight of the next state's value
    epsilon   the probability of exploring, which is choosing uniformly among all actions

When it does not explore, an epsilon-greedy policy chooses a greedy action: one of maximal value.

In the words of the blog post "Max or Honest Average": state = spot, action = move, value = worth,
next state = landing, alpha = size, gamma = dilute, epsilon = wander.

The reference comes first: the core functions, training, environments and replay. You can stop
reading there. Skip its calls to _check functions, which reject invalid input, and to _parse,
_convert and _get functions, which put valid input in a standard form. They are defined next, under
Input validation. Three tools come last: dynamic programming, checking a learner, and rendering with
the command line.
"""

import functools
import itertools
import math
import os
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from numbers import Integral
from random import Random
from typing import Any, NamedTuple, Protocol, SupportsFloat
lazy import argparse  # lazy: loaded on first use, so that importing tdref is fast
lazy import heapq
lazy import warnings
lazy from fractions import Fraction

# ==== Policy, targets and update ====
# The nine core functions, each with its equation and an example (after >>>). Parameters after a *
# are keyword-only. The functions need only the imports once the _check lines are deleted.


def make_table(n_states: int, n_actions: int, initial: float = 0) -> list[list[float]]:
    """Create a table with a separate row for each state.

    q[state][action] = initial

    >>> make_table(2, 3)
    [[0, 0, 0], [0, 0, 0]]
    """
    _check_table_size(n_states, n_actions)
    return [[initial] * n_actions for _ in range(n_states)]


def greedy_actions(row: Sequence[float]) -> list[int]:
    """Return every action of maximal value.

    row[action] == max(row)

    >>> greedy_actions([-1, -3, -1])
    [0, 2]
    """
    _check_row(row)
    max_value = max(row)
    return [action for action in range(len(row)) if row[action] == max_value]


def policy_weights(row: Sequence[float], *, epsilon: float) -> list[float]:
    """Return each action's probability under the epsilon-greedy policy.

    epsilon / n_actions, plus (1 - epsilon) / len(greedy) for a greedy action

    >>> policy_weights([1, 3, 1, 1], epsilon=0.1)
    [0.025, 0.925, 0.025, 0.025]
    """
    _check_unit_interval("epsilon", epsilon)
    greedy = greedy_actions(row)
    n_actions = len(row)
    weights = [epsilon / n_actions] * n_actions
    for action in greedy:
        weights[action] += (1 - epsilon) / len(greedy)
    return weights


def choose_action(row: Sequence[float], *, epsilon: float, rng: Random) -> int:
    """Sample an action from the epsilon-greedy policy.

    Uniform over all actions with probability epsilon, otherwise uniform over the greedy actions.

    >>> choose_action([1, 3, 1, 1], epsilon=0, rng=Random(0))
    1
    """
    _check_unit_interval("epsilon", epsilon)
    if rng.random() < epsilon:
        _check_row(row)
        actions: Sequence[int] = range(len(row))
    else:
        actions = greedy_actions(row)
    if len(actions) == 1:
        return actions[0]
    # Not rng.choice, whose seeded results may change between Python versions.
    return actions[math.floor(rng.random() * len(actions))]


def expected_value(row: Sequence[float], *, epsilon: float) -> float:
    """Return the expected action value under the epsilon-greedy policy.

    The sum of weights[action] * row[action] over all actions.

    >>> expected_value([8, 4, 0, 0], epsilon=0.1)
    7.5
    """
    weights = policy_weights(row, epsilon=epsilon)
    total: float = 0  # not sum(), whose rounding would change seeded runs
    for action in range(len(row)):
        if weights[action]:  # 0 * -inf would be NaN
            total += weights[action] * row[action]
    if total > max(row):  # only rounding error can put the total outside the row's range
        return max(row)
    if total < min(row):
        return min(row)
    return total


def q_learning_target(reward: float, next_row: Sequence[float] | None, *, gamma: float) -> float:
    """Return the TD target of Q-learning.

    reward + gamma * max(next_row)

    >>> q_learning_target(1, [8, 4, 0, 0], gamma=0.5)
    5.0
    """
    _check_unit_interval("gamma", gamma)
    if next_row is None:
        return reward
    _check_row(next_row)
    return reward + gamma * max(next_row)


def expected_sarsa_target(
    reward: float, next_row: Sequence[float] | None, *, gamma: float, epsilon: float
) -> float:
    """Return the TD target of Expected Sarsa.

    reward + gamma * expected_value(next_row)

    >>> expected_sarsa_target(1, [8, 4, 0, 0], gamma=0.5, epsilon=0.1)
    4.75
    """
    _check_unit_interval("gamma", gamma)
    if next_row is None:
        _check_unit_interval("epsilon", epsilon)
        return reward
    return reward + gamma * expected_value(next_row, epsilon=epsilon)


def sarsa_target(
    reward: float, next_row: Sequence[float] | None, next_action: int, *, gamma: float
) -> float:
    """Return the TD target of Sarsa.

    reward + gamma * next_row[next_action]

    >>> sarsa_target(1, [8, 4, 0, 0], 1, gamma=0.5)
    3.0
    """
    _check_unit_interval("gamma", gamma)
    if next_row is None:
        return reward
    _check_next_action(next_row, next_action)
    return reward + gamma * next_row[next_action]


def update(q: _Table, state: Hashable, action: int, target: float, *, alpha: float) -> float:
    """Move one action value toward the TD target, in place, and return its new value.

    q[state][action] += alpha * (target - q[state][action])

    >>> update([[0, 4]], 0, 1, target=10, alpha=0.25)
    5.5
    """
    _check_unit_interval("alpha", alpha)
    _check_entry(q, state, action, target)
    row: list[float] = q[state]
    row[action] += alpha * (target - row[action])
    return row[action]


# ==== Training ====

_METHODS = ("q-learning", "sarsa", "expected-sarsa")
_DEFAULT_MAX_STEPS = 1_000_000


def _run_episode(
    env: _Environment,
    state: Hashable,
    q: _Table,
    method: str,
    *,
    alpha: float,
    gamma: float,
    epsilon: float,
    rng: Random,
    max_steps: int | None,
) -> tuple[float, int]:
    """Learn from one episode, and return its sum of rewards and its step count."""
    episode_return = 0.0
    action = None
    for step_count in range(1, (max_steps or _DEFAULT_MAX_STEPS) + 1):
        if action is None:
            action = choose_action(q[state], epsilon=epsilon, rng=rng)
        next_state, reward, terminated, truncated, _ = env.step(action)
        reward = float(reward)  # a NumPy float32 would reduce the table's precision
        episode_return += reward

        next_action = None  # only Sarsa chooses it before the update
        if terminated:
            target = reward
        elif method == "sarsa":
            next_action = choose_action(q[next_state], epsilon=epsilon, rng=rng)
            target = sarsa_target(reward, q[next_state], next_action, gamma=gamma)
        elif method == "q-learning":
            target = q_learning_target(reward, q[next_state], gamma=gamma)
        else:
            target = expected_sarsa_target(reward, q[next_state], gamma=gamma, epsilon=epsilon)
        update(q, state, action, target, alpha=alpha)

        if terminated or truncated:
            return episode_return, step_count
        state, action = next_state, next_action
    if max_steps is None:
        raise ValueError(f"an episode exceeded {_DEFAULT_MAX_STEPS:,} steps, with max_steps=None")
    return episode_return, max_steps


class Run(NamedTuple):
    """The learned table, and each episode's undiscounted return and step count."""

    q: Any
    returns: list[float]
    lengths: list[int]


def train(
    world: _Environment,
    method: str,
    *,
    episodes: int,
    alpha: _Schedule,
    gamma: float,
    epsilon: _Schedule,
    seed: int | None = None,
    q: _Table | None = None,
    max_steps: int | None = None,
) -> Run:
    """Learn action values by acting in an environment, and return a Run.

    world       an environment with Gymnasium's reset and step, such as a World
    method      "q-learning", "sarsa" or "expected-sarsa"
    episodes    the number of episodes
    alpha       the step size, or a function that gives it for each episode index (from 0)
    gamma       the discount factor
    epsilon     the exploration probability, or a function as for alpha
    seed        seeds the agent and the environment, so that the run is reproducible
    q           a table to update in place; by default, a new table of zeros
    max_steps   truncates each episode after this many steps

    One seed repeats one random stream. To continue training a table, give each call a new seed.
    """
    method = _parse_choice("method", method, _METHODS)
    gamma = _parse_unit_interval("gamma", gamma)
    episodes = _parse_integer("episodes", episodes, minimum=0)
    max_steps = _parse_integer("max_steps", max_steps, minimum=1)
    rng = Random(_parse_integer("seed", seed, minimum=0))
    q, rows = _parse_training_table(q, world)
    env_seed = math.floor(rng.random() * 2**31)  # seed itself could repeat the agent's samples
    run = Run(q, returns=[], lengths=[])
    for episode in range(episodes):
        is_seeded = episode == 0 and seed is not None
        state = _parse_reset_result(world.reset(seed=env_seed) if is_seeded else world.reset())
        episode_return, step_count = _run_episode(
            world,
            state,
            rows,
            method,
            alpha=_evaluate_schedule(alpha, episode),
            gamma=gamma,
            epsilon=_evaluate_schedule(epsilon, episode),
            rng=rng,
            max_steps=max_steps,
        )
        run.returns.append(episode_return)
        run.lengths.append(step_count)
    return run


def _evaluate_schedule(schedule: _Schedule, episode: int) -> float:
    return float(schedule(episode) if callable(schedule) else schedule)


type _Schedule = float | Callable[[int], float]


class _Table(Protocol):
    """A list, dict or 2-D array with one row for each state."""

    def __getitem__(self, state: Any, /) -> Any: ...
    def __iter__(self) -> Iterator[object]: ...
    def __len__(self) -> int: ...


class _Environment(Protocol):
    """The part of Gymnasium's Env that train calls."""

    def reset(self, *, seed: int | None = None) -> tuple[Hashable, object]: ...
    def step(self, action: Any, /) -> tuple[Hashable, SupportsFloat, bool, bool, object]: ...


# ==== Environments ====

_CLIFF_LAYOUT = """
    ............
    ............
    ............
    SCCCCCCCCCCG"""
_LAKE_LAYOUT = "SFFF\nFHFH\nFFFH\nHFFG"


def cliff_world(layout: Iterable[Iterable[str]] = _CLIFF_LAYOUT) -> _Grid:
    """Create the cliff walking grid, whose actions are up, right, down and left.

    Each step has reward -1, and the goal G is terminal. A step onto the cliff C has reward -100 and
    leads to the start S. layout has one line or list for each row, with . or F for a free cell.
    """
    rewards = {"S": -1, ".": -1, "F": -1, "C": -100, "G": -1}
    return _Grid(layout, rewards, arrows="^>v<", turns=[0])


def frozen_lake(layout: Iterable[Iterable[str]] = _LAKE_LAYOUT, *, slippery: bool) -> _Grid:
    """Create the frozen lake grid, whose actions are left, down, right and up.

    The goal G and each hole H are terminal. Reaching G has reward 1, and all other rewards are 0.
    If slippery, the agent moves forward or to either side, each with probability 1/3.
    layout has one line or list for each row, with S for the start and . or F for a free cell.
    """
    _check_boolean("slippery", slippery)
    rewards = {"S": 0, ".": 0, "F": 0, "H": 0, "G": 1}
    return _Grid(layout, rewards, arrows="<v>^", turns=[-1, 0, 1] if slippery else [0])


# A plain tuple, because step unpacks it faster than a NamedTuple.
type _Outcome = tuple[float, Any, float, bool]  # probability, next_state, reward, terminated
type _Model = dict[Any, dict[int, list[_Outcome]]]


class World:
    """An environment that samples transitions from a model, with Gymnasium's reset and step.

    P       the model: P[state][action] = [(probability, next_state, reward, terminated), ...]
    start   the start state, or its distribution: a dict, list or array of probabilities by state

    P may be built from lists or mappings, and is copied. States are any hashable values, and each
    state's actions count from 0. If terminated is true, next_state may be anything. A state whose
    every action returns to it with reward 0 is also terminal. There is no time limit.
    """

    def __init__(self, P: Any, start: object) -> None:
        self.P = _parse_model(P)
        self.start = _parse_start(start, self.P)
        self._rng: Random | None = None
        self.reset()

    def reset(
        self, *, seed: int | None = None, options: object = None
    ) -> tuple[Any, dict[str, Any]]:
        """Start an episode, and return (state, info)."""
        if seed is not None:
            self._rng = Random(f"world {seed}")  # independent of the caller's own Random(seed)
        self._state = self.start
        if isinstance(self.start, dict):
            _, self._state = self._sample_outcome(zip(self.start.values(), self.start, strict=True))
        self._terminated = False
        return self._state, {}

    def step(self, action: int) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        """Take an action, and return (next_state, reward, terminated, truncated, info)."""
        if self._terminated:
            raise ValueError("the episode has terminated: call reset() before the next step")
        try:
            outcomes = self.P[self._state][action]
        except KeyError:
            last_action = len(self.P[self._state]) - 1
            raise ValueError(
                f"action must be 0 to {last_action} in state {self._state!r}, got {action!r}"
            ) from None
        outcome = outcomes[0] if len(outcomes) == 1 else self._sample_outcome(outcomes)
        _, self._state, reward, self._terminated = outcome
        return self._state, reward, self._terminated, False, {}

    def close(self) -> None:
        """Do nothing. Scripts written for Gymnasium call this."""

    def _sample_outcome(self, outcomes: Iterable[tuple[Any, ...]]) -> tuple[Any, ...]:
        """Sample from a categorical distribution. Each outcome begins with its probability."""
        uniform_sample = (self._rng or _UNSEEDED_RNG).random()
        for outcome in outcomes:
            uniform_sample -= outcome[0]
            if uniform_sample < 0.0:
                break
        return outcome


_DIRECTIONS = {"^": (-1, 0), ">": (0, 1), "v": (1, 0), "<": (0, -1)}


class _Grid(World):
    """A World whose states are the cells of a grid, in row-major order.

    arrows gives each action's direction. A step rotates it by a random one of the quarter turns.
    """

    def __init__(
        self,
        layout: Iterable[Iterable[str]],
        rewards: dict[str, int],
        arrows: str,
        turns: list[int],
    ) -> None:
        rows = _parse_layout(layout, letters="".join(rewards))
        self.cells = "".join(rows)
        self.width = len(rows[0])
        self.arrows = arrows
        self.observation_space = _Discrete(len(self.cells), name="states")
        self.action_space = _Discrete(4, name="actions")
        start = self.cells.index("S")
        probability = 1 / len(turns)

        def make_outcome(state: int, arrow: str) -> _Outcome:
            if self.cells[state] in "CGH":  # the agent never acts here
                return probability, state, 0.0, True
            dy, dx = _DIRECTIONS[arrow]
            y = state // self.width + dy
            x = state % self.width + dx
            is_inside = 0 <= y < len(rows) and 0 <= x < self.width
            next_state = y * self.width + x if is_inside else state
            cell = self.cells[next_state]
            return probability, start if cell == "C" else next_state, rewards[cell], cell in "GH"

        def make_outcomes(state: int, action: int) -> list[_Outcome]:
            return [make_outcome(state, arrows[(action + turn) % 4]) for turn in turns]

        states = range(len(self.cells))
        P = [[make_outcomes(state, action) for action in range(4)] for state in states]
        super().__init__(P, start)


class _Discrete:
    """The integers 0 to n - 1, like Gymnasium's Discrete space."""

    def __init__(self, n: int, name: str) -> None:
        self.n = n
        self._name = name  # part of the seed, so that two spaces with one seed are independent
        self._rng: Random | None = None

    def seed(self, seed: int | None = None) -> None:
        self._rng = None if seed is None else Random(f"{self._name} {seed}")

    def sample(self) -> int:
        return math.floor((self._rng or _UNSEEDED_RNG).random() * self.n)


# Unseeded objects share this generator, so that a copy of one does not repeat its samples.
_UNSEEDED_RNG = Random()
if hasattr(os, "register_at_fork"):  # Windows has no fork
    os.register_at_fork(after_in_child=_UNSEEDED_RNG.seed)


# ==== Replay ====


def replay(
    q: _Table,
    transitions: Iterable[object],
    method: str,
    *,
    alpha: float,
    gamma: float,
    epsilon: float | None = None,
) -> list[Step]:
    """Apply one update for each recorded transition, and return a Step for each update.

    q             the table to update in place; a row may be a dict keyed by action
    transitions   each is (state, action, reward, next_state), and Sarsa adds next_action
    method        "q-learning", "sarsa" or "expected-sarsa"
    alpha         the step size
    gamma         the discount factor
    epsilon       the exploration probability in Expected Sarsa's target

    next_state is None if it is terminal. After truncation, give the real next state. A transition
    may also be a dict or named tuple with those names, and may then add terminated and truncated.
    """
    method = _parse_choice("method", method, _METHODS)
    alpha, gamma, epsilon = map(_convert_numpy_scalar, (alpha, gamma, epsilon))
    _check_replay_arguments(q, method, epsilon)
    log = []
    steps = []
    for fields in transitions:
        transition = _parse_transition(fields, method)
        state, action, reward, next_state, next_action, _ = transition
        next_row, next_action = _get_next_row(q, next_state, next_action, method)
        _check_key("state", state, q)
        _check_key("action", action, q[state])
        old = q[state][action]
        target = _compute_target(method, next_row, next_action, epsilon, reward, gamma)
        next_value = _compute_target(method, next_row, next_action, epsilon, reward=0, gamma=1)
        new = update(q, state, action, target, alpha=alpha)
        terms = (reward, next_value, alpha, gamma)
        steps.append(Step(state, action, old, target, target - old, new, terms))
        log.append(transition)
    _check_field_order(q, log, steps)
    return steps


def _compute_target(
    method: str,
    next_row: Sequence[float] | None,
    next_action: int,
    epsilon: Any,
    reward: float,
    gamma: float,
) -> float:
    """Return the TD target. At reward 0 and gamma 1, it is the value read from next_row."""
    if method == "q-learning":
        return q_learning_target(reward, next_row, gamma=gamma)
    if method == "expected-sarsa":
        return expected_sarsa_target(reward, next_row, gamma=gamma, epsilon=epsilon)
    return sarsa_target(reward, next_row, next_action, gamma=gamma)


class Step(NamedTuple):
    """One update of q[state][action] from old to new. Print it to see the arithmetic.

    error is the TD error. terms is (reward, future, alpha, gamma), where future is the value that
    the target reads from the next row.
    """

    state: Any
    action: Any
    old: float
    target: float
    error: float
    new: float
    terms: tuple[float, ...]

    def __str__(self) -> str:
        numbers = (self.old, self.target, self.new, *self.terms)
        formatted = (str(x) if isinstance(x, Fraction) else f"{x:.12g}" for x in numbers)
        old, target, new, reward, next_value, alpha, gamma = formatted
        return (
            f"future = {next_value}\n"
            f"target = {reward} + {gamma} * {next_value} = {target}\n"
            f"q[{self.state!r}][{self.action!r}] = {old} + {alpha} * ({target} - {old}) = {new}"
        )


# ==== Input validation ====
# The reference calls this part, but you need not read it. Each check rejects input that would
# otherwise give a wrong result, a hang or lost work.

# The core functions' arguments

_ROW_TYPE_MESSAGE = "a row must be a list of numbers (int, float or Fraction), not a dict or table"
_TABLE_TYPE_MESSAGE = (
    "q must be a list, dict or NumPy array with a row of values for each state, "
    "indexed as q[state][action]"
)
_ALIASED_ROWS_MESSAGE = (
    "two states of q have the same list as their row, as after [row] * n or dict.fromkeys: "
    "create each row separately, or use make_table"
)


def _check_table_size(n_states: int, n_actions: int) -> None:
    if n_states < 1 or n_actions < 1 or int(n_states) * int(n_actions) > 10_000_000:
        raise ValueError(
            "n_states and n_actions must be positive and give at most 10,000,000 entries, "
            f"got {n_states} and {n_actions}"
        )


def _check_unit_interval(name: str, value: float) -> None:
    if not 0.0 <= value <= 1.0:
        raise ValueError(f"{name} must be in [0, 1], got {value!r}")


def _check_row(row: Sequence[float]) -> None:
    """Reject what max would accept silently: a dict's keys, a table's rows, and some NaNs."""
    if type(row) is not list and hasattr(row, "keys"):  # the first test is only for speed
        raise ValueError(f"{_ROW_TYPE_MESSAGE}, got {row!r:.200}")
    try:
        if math.isnan(sum(row, 0.0)) and any(map(math.isnan, row)):  # inf - inf is NaN too
            raise ValueError(f"a row must contain no NaN or masked value, got {row!r:.200}")
    except TypeError:
        raise ValueError(f"{_ROW_TYPE_MESSAGE}, got {row!r:.200}") from None


def _check_next_action(row: Sequence[float], action: int) -> None:
    """Require row[action] to be one number. Sarsa does not read the rest of the row."""
    if action is True or action is False or action < 0:
        raise ValueError(f"next_action must be an index from 0, not a done flag, got {action!r}")
    is_float_list = type(row) is list and type(row[action]) is float
    if not is_float_list and (hasattr(row, "keys") or hasattr(row[action], "__len__")):
        raise ValueError(f"{_ROW_TYPE_MESSAGE}, got {row!r:.200}")


def _check_entry(q: _Table, state: Any, action: int, target: float) -> None:
    try:
        row = q[state]
        is_finite = math.isfinite(target - row[action])
    except KeyError, TypeError:
        _check_table_type(q)  # raises a clearer error if the table's type is the cause
        raise
    if not is_finite:
        raise ValueError(
            f"TD error must be finite, got target={target} "
            f"and q[{state!r}][{action!r}]={row[action]}"
        )
    if type(row) is not list and hasattr(row, "dtype") and row.dtype.kind != "f":
        raise ValueError(f"an array q must contain floats, not integers or objects, got {row!r}")
    if type(q) is _ValidatedRows:
        return
    if isinstance(q, dict):
        for other_state in itertools.islice(q, 4):  # enough to detect dict.fromkeys
            if q[other_state] is row and other_state != state:
                raise ValueError(_ALIASED_ROWS_MESSAGE)
    elif hasattr(q, "keys"):  # in a DataFrame, q[state] is a copy of a column
        raise ValueError(f"{_TABLE_TYPE_MESSAGE}, got {type(q).__name__}")
    elif isinstance(state, tuple):
        raise ValueError(f"q must be a dict, not a list or array, if a state is a tuple: {state}")
    elif state < 0:
        raise ValueError(f"state must not be negative, got {state}")
    elif len(q) > 1 and (row is q[int(state) - 1] or row is q[(int(state) + 1) % len(q)]):
        raise ValueError(_ALIASED_ROWS_MESSAGE)
    if (type(row) is list or not hasattr(row, "keys")) and action < 0:
        raise ValueError(f"action must not be negative, got {action}")


# Scalars


def _convert_numpy_scalar(value: Any) -> Any:
    """Return a NumPy scalar as a Python scalar, because a float32 would reduce q's precision."""
    if not hasattr(value, "dtype"):
        return value
    if hasattr(value, "filled") and value.mask:  # item() would return 0
        raise ValueError("got a masked value, which has no number: fill it in or drop it")
    return value.item()


def _check_boolean(name: str, value: object) -> None:
    if value not in (True, False):
        raise ValueError(f"{name} must be True or False, got {value!r}")


def _parse_choice(name: str, text: str, choices: Sequence[str]) -> str:
    normalized = "".join(filter(str.isalnum, str(text).lower()))
    for choice in choices:
        if choice.replace("-", "") == normalized:
            return choice
    raise ValueError(f"{name} must be one of {', '.join(choices)}, got {text!r:.200}")


def _parse_unit_interval(name: str, value: float) -> float:
    _check_unit_interval(name, value)
    return float(value)


def _parse_integer(name: str, value: int | None, minimum: int) -> Any:
    if value is not None and value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, got {value!r}")
    return _convert_numpy_scalar(value)


# Tables

type _ActionCounts = dict[Hashable, int]
type _Rows = Mapping[Hashable, Sequence[float]]


class _ValidatedRows(dict[Hashable, Sequence[float]]):
    """Rows that train has validated, so that update can skip some of its checks."""


def _convert_to_mapping(items: Iterable[object]) -> Mapping[Any, Any]:
    # A dict is a Mapping too, but the test for dict is much faster.
    return items if isinstance(items, (dict, Mapping)) else dict(enumerate(items))


def _get_first_rows(q: _Table) -> list[object]:
    """Return at most 100 rows, because scanning a large table would cost more than an update."""
    return list(itertools.islice(q.values() if isinstance(q, dict) else q, 100))


def _check_table_type(q: _Table) -> None:
    if isinstance(q, Run):
        raise ValueError("q must be a table, got a Run: pass its .q")
    if (dimension_count := getattr(q, "ndim", 2)) > 2:
        raise ValueError(
            f"an array q must be 2-D, with a row for each state, got {dimension_count}-D"
        )
    if rows := _get_first_rows(q):
        is_flat = not any(hasattr(row, "__len__") for row in rows)
    else:
        is_flat = getattr(q, "default_factory", None) in (int, float)
    if is_flat or (hasattr(q, "keys") and not isinstance(q, dict)):
        raise ValueError(f"{_TABLE_TYPE_MESSAGE}, got {type(q).__name__} {q!r:.200}")


def _check_no_aliased_rows(rows: Iterable[object]) -> None:
    """Check only mutable rows, because several terminal states may have None or 0 as a row."""
    ids = [id(row) for row in rows if type(row) is list or hasattr(row, "__setitem__")]
    if len(set(ids)) < len(ids):
        raise ValueError(_ALIASED_ROWS_MESSAGE)


def _make_zero_table(action_counts: _ActionCounts) -> Any:
    """Return a list if the states are 0 to n - 1, and otherwise a dict."""
    if not action_counts:
        raise ValueError("q must be given unless world is a World or has spaces, got None")
    rows = {state: [0.0] * n_actions for state, n_actions in action_counts.items()}
    is_indexed = all(
        isinstance(state, Integral) and not isinstance(state, bool) and 0 <= int(state) < len(rows)
        for state in rows
    )
    return [rows[state] for state in range(len(rows))] if is_indexed else rows


def _parse_table(q: _Table, action_counts: _ActionCounts) -> _Rows:
    """Return q's rows in a mapping, which unlike a list does not accept state -1."""
    rows = _convert_to_mapping(q)
    _check_table_type(q)  # second, because it would consume an iterator
    if isinstance(q, dict) and action_counts:
        for key in q:
            if key not in action_counts:
                example = next(iter(action_counts))
                raise ValueError(f"q has the key {key!r}, which is not a state such as {example!r}")
        if isinstance(q, defaultdict):
            copy = q.copy()  # reading a missing row inserts it
            rows = {state: copy[state] for state in action_counts}
    if action_counts and len(rows) != len(action_counts):
        raise ValueError(
            f"q must have a row for each of {len(action_counts)} states, got {len(rows)}"
        )
    for state, n_actions in action_counts.items():
        if len(rows[state]) != n_actions:
            raise ValueError(f"q[{state!r}] must have {n_actions} actions, got {rows[state]!r}")
    return rows


def _parse_training_table(q: _Table | None, env: _Environment) -> tuple[_Table, _Rows]:
    """Return the table and its rows. Validate all rows now, so that a long run cannot fail late."""
    action_counts = _get_action_counts(env)
    table = _make_zero_table(action_counts) if q is None else q
    rows = _parse_table(table, action_counts)
    _check_no_aliased_rows(rows.values())
    for state, row in rows.items():
        if isinstance(row, dict) or not all(map(math.isfinite, row)):
            message = f"q[{state!r}] must be a list of finite numbers, got {row!r:.200}"
            if -math.inf in row:
                message += ". To forbid an action, use a World(P, start) whose P[state] omits it"
            raise ValueError(message)
    if rows is table and not action_counts:
        return table, rows  # a defaultdict must still be able to add rows
    if isinstance(table, defaultdict):
        table.update(rows)
    return table, _ValidatedRows(rows)


# Environments


def _get_action_counts(env: Any) -> _ActionCounts:
    """Return the number of actions in each state, or {} if env does not declare them."""
    if not hasattr(env, "observation_space"):
        model = env.P if isinstance(env, World) else {}
        return {state: len(actions) for state, actions in model.items()}
    actions = _parse_space("action_space", env.action_space)
    if actions.start != 0:
        raise ValueError(f"action_space must count from 0, got {env.action_space!r}")
    is_tuple = isinstance(env.observation_space, Sequence)
    spaces = env.observation_space if is_tuple else [env.observation_space]
    axes = [_parse_space("observation_space", space) for space in spaces]
    _check_table_size(math.prod(map(len, axes)), len(actions))
    return dict.fromkeys(itertools.product(*axes) if is_tuple else axes[0], len(actions))


def _parse_space(name: str, space: object) -> range:
    shape = getattr(space, "shape", ())  # MultiBinary has an n too, and a nonempty shape
    if shape or not hasattr(space, "n"):
        raise ValueError(
            f"{name} must be Discrete (observations may be a Tuple of them), got {space!r:.200}"
        )
    start = int(getattr(space, "start", 0))
    return range(start, start + int(space.n))


def _parse_reset_result(result: tuple[Hashable, object]) -> Hashable:
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise ValueError(
            f"world.reset must return a tuple (state, info), with info a dict, got {result!r:.200}"
        )
    return result[0]


def _parse_model(P: Iterable[object]) -> _Model:
    given = {
        state: _convert_to_mapping(actions) for state, actions in _convert_to_mapping(P).items()
    }
    _check_model_format(given)
    absorbing = {state for state, actions in given.items() if _is_absorbing(state, actions)}
    return {
        state: {
            action: _parse_outcomes(f"P[{state!r}][{action}]", actions[action], given, absorbing)
            for action in range(len(actions))
        }
        for state, actions in given.items()
    }


def _check_model_format(P: Mapping[Hashable, Mapping[int, list[_Outcome]]]) -> None:
    for state, actions in P.items():
        if actions.keys() != set(range(len(actions))):
            raise ValueError(
                f"P[{state!r}] must number its actions from 0 with no gap, got {list(actions)}"
            )
        for action, outcomes in actions.items():
            try:
                for probability, _, reward, _ in outcomes:
                    math.fsum((probability, reward))  # raises unless both are numbers
            except TypeError, ValueError:
                raise ValueError(
                    f"P[{state!r}][{action}] must be a list of tuples "
                    "(probability, next_state, reward, terminated), "
                    f"whose probability and reward are numbers, got {outcomes!r:.200}"
                ) from None


def _is_absorbing(state: Hashable, actions: Mapping[int, list[_Outcome]]) -> bool:
    """Recognize a terminal state in the form of Sutton and Barto's section 3.4."""
    return all(
        not terminated and next_state == state and reward == 0
        for outcomes in actions.values()
        for probability, next_state, reward, terminated in outcomes
        if probability
    )


def _parse_outcomes(
    name: str, outcomes: list[_Outcome], P: Mapping[Hashable, object], absorbing: set[Hashable]
) -> list[_Outcome]:
    """Return the outcomes of positive probability, in floats, with probabilities that sum to 1."""
    for probability, next_state, reward, terminated in outcomes:
        if not probability >= 0:  # also rejects NaN
            raise ValueError(f"{name} must have nonnegative probabilities, got {probability!r}")
        _check_boolean(f"terminated in {name}", terminated)
        if not math.isfinite(reward):
            raise ValueError(f"{name} must have finite rewards, got {reward!r}")
        if not terminated and not (isinstance(next_state, Hashable) and P.get(next_state)):
            raise ValueError(
                f"next_state in {name} must be a state that has actions in P, unless terminated "
                f"is True, got {next_state!r:.200}"
            )
    total = math.fsum([outcome[0] for outcome in outcomes])
    if abs(total - 1) >= 1e-6:  # the tolerance allows for 32-bit floats
        raise ValueError(f"{name} must have probabilities that sum to 1, got {total!r}")
    return [
        (
            float(probability) / total,
            next_state,
            float(reward),
            bool(terminated) or next_state in absorbing,
        )
        for probability, next_state, reward, terminated in outcomes
        if probability
    ]


def _parse_start(start: Any, P: _Model) -> Any:
    """Return one state, or a dict of the states with positive probability."""
    if isinstance(start, Hashable) and any(state == start and P[state] for state in P):
        return start
    is_indexed = P.keys() == set(range(len(P)))
    is_list = isinstance(start, list) or getattr(start, "ndim", 0) == 1
    if not (hasattr(start, "items") or (is_indexed and is_list and len(start) == len(P))):
        raise ValueError(
            "start must be a state that has actions in P, or a dict of probabilities by state"
            + (f", or a list of {len(P)} probabilities" if is_indexed else "")
            + f", got {start!r:.200}"
        )
    given = dict(start.items() if hasattr(start, "items") else enumerate(start))
    outcomes = [(given[state], state, 0.0, False) for state in given if given[state] != 0]
    # Checked here, because the message of _parse_outcomes names next_state and terminated.
    if invalid_states := [state for _, state, _, _ in outcomes if not P.get(state)]:
        raise ValueError(
            f"start must have only states with actions in P, got {invalid_states[0]!r:.200}"
        )
    return {
        state: probability
        for probability, state, _, _ in _parse_outcomes("start", outcomes, P, absorbing=set())
    }


def _parse_layout(layout: Iterable[Iterable[str]], letters: str) -> list[str]:
    lines = layout.splitlines() if isinstance(layout, str) else map("".join, layout)
    words_by_line = [line.upper().split() for line in lines if line.strip()]
    if len(words_by_line) == 1 and sum(len(word) > 1 for word in words_by_line[0]) > 1:
        raise ValueError(
            f"layout {layout!r:.200} is ambiguous: put each row on its own line, "
            "or remove the spaces if it is one row"
        )
    rows = ["".join(words) for words in words_by_line]
    for row in rows:
        if not set(row) <= set(letters):
            raise ValueError(f"layout must contain only the letters {letters}, got {row!r:.200}")
        if len(row) != len(rows[0]):
            raise ValueError(f"layout rows must all have {len(rows[0])} cells, got {row!r:.200}")
    cells = "".join(rows)
    if len(cells) > 250_000:
        raise ValueError(f"layout must have at most 250,000 cells, got {len(cells)}")
    if cells.count("S") != 1:
        raise ValueError(f"layout must have exactly one S, got {rows!r:.200}")
    return rows


# Transitions

_FIELD_ALIASES = {
    "state": "s o obs observation",
    "action": "a act",
    "reward": "r rew",
    "next_state": (
        "s2 s_ sp ns next_s s_next s_prime new_state "
        "o2 obs2 next_obs obs_next new_obs next_observation"
    ),
    "next_action": "a2 a_ ap na next_a a_next a_prime next_act",
}
_FIELD_ORDER = "(state, action, reward, next_state)"
_TERMINATION_HINT = "mark termination with next_state=None, or with a field named terminated"
_NEXT_STATE_HINT = (
    f". The field order is {_FIELD_ORDER}. If next_state is terminal, {_TERMINATION_HINT}"
)

# state, action, reward, next_state (None on termination), next_action, is_named
# A plain tuple, because a NamedTuple makes replay about a tenth slower.
type _Transition = tuple[Any, ...]


def _check_replay_arguments(q: _Table, method: str, epsilon: float | None) -> None:
    if method == "expected-sarsa" and epsilon is None:
        raise ValueError("expected-sarsa needs epsilon, got None")
    _check_table_type(q)
    _check_no_aliased_rows(_get_first_rows(q))


def _parse_transition(transition: Any, method: str) -> _Transition:
    if hasattr(transition, "_asdict"):
        return _parse_named_transition(transition._asdict())
    if hasattr(transition, "items"):
        return _parse_named_transition(dict(transition.items()))
    is_sequence = isinstance(transition, (tuple, list)) or getattr(transition, "ndim", 0) == 1
    if not is_sequence or len(transition) not in (4, 5):
        raise ValueError(
            f"each transition must be a tuple {_FIELD_ORDER}, to which Sarsa adds next_action, "
            f"got {transition!r:.200}"
        )
    values = [_convert_numpy_scalar(value) for value in transition]
    if len(values) == 4:
        values.append(None)
    elif values[4] is not None and method != "sarsa":
        raise ValueError(
            f"only Sarsa takes a fifth field, got {transition!r:.200}. Remove it, and if it is a "
            f"done flag, {_TERMINATION_HINT}"
        )
    return *values, False


def _parse_named_transition(named: dict[Hashable, Any]) -> _Transition:
    fields = dict(zip(_parse_field_names(tuple(named)), named.values(), strict=True))
    if "terminated" in fields:
        _check_boolean("terminated", fields["terminated"])
        if fields["next_state"] is None and not fields["terminated"]:
            raise ValueError(
                "next_state=None means termination, which contradicts terminated=False. "
                f"After truncation, give the real next state. Got {named!r:.200}"
            )
        for name in "next_state", "next_action":
            if fields["terminated"]:
                fields[name] = None
            elif isinstance(fields.get(name), float) and fields[name].is_integer():
                fields[name] = int(fields[name])  # missing values make a pandas column float
    values = [_convert_numpy_scalar(fields.get(name)) for name in _FIELD_ALIASES]
    return *values, True


@functools.lru_cache  # a log's transitions all have the same names
def _parse_field_names(given_names: tuple[Hashable, ...]) -> list[str]:
    """Return the names in lower case, with each alias replaced by its field's name."""
    names = ["_".join(str(name).lower().split()) for name in given_names]
    for field, aliases in _FIELD_ALIASES.items():
        names = [field if name in aliases.split() else name for name in names]
        if names.count(field) > 1:
            raise ValueError(f"a transition must have only one {field} field, got {given_names}")
    # DataFrame.itertuples adds an Index. Any other unknown field could be the termination flag.
    has_unknown_field = not set(names) <= {*_FIELD_ALIASES, "truncated", "index"}
    has_required_fields = set(names) >= {"state", "action", "reward", "next_state"}
    if not has_required_fields or (has_unknown_field and "terminated" not in names):
        raise ValueError(
            "a transition's fields must be state, action, reward, next_state, and optionally "
            "next_action, terminated (not done, which may mean a time limit) and truncated, "
            f"got {given_names}. Other fields are ignored only if terminated is present. A named "
            "tuple of the first four or five, in that order, may be passed as tuple(transition)"
        )
    return names


def _check_key(field: str, key: Any, items: Any, hint: str = "") -> None:
    """Require a transition's field to select a row of a table, or a value of a row."""
    # A list would accept -1, and an array would accept a tuple too.
    if not ((isinstance(key, int) and key >= 0) or hasattr(items, "keys")):
        raise ValueError(
            f"q has no {field} {key!r}: it must be a nonnegative int, "
            f"because the {type(items).__name__} that it indexes is not a dict{hint}"
        )
    try:
        items[key]
    except LookupError, TypeError:
        raise ValueError(
            f"q has no {field} {key!r}: it is not a key or index of {items!r:.200}{hint}"
        ) from None


def _get_next_row(
    q: _Table, next_state: Any, next_action: Any, method: str
) -> tuple[Sequence[float] | None, Any]:
    """Return the next row as a sequence, and the index of Sarsa's next action in it."""
    if next_state is None:
        return None, None
    # A defaultdict would accept pandas' missing value. A reward or a flag can equal an int state.
    if repr(next_state) == "<NA>" or (
        isinstance(next_state, (float, bool))
        and not (isinstance(q, dict) and any(isinstance(key, type(next_state)) for key in q))
    ):
        raise ValueError(
            f"q has no next_state {next_state!r}. The field order is {_FIELD_ORDER}, and numbered "
            "states are int. A missing next_state in a frame needs True in a terminated column"
        )
    _check_key("next_state", next_state, q, _NEXT_STATE_HINT)
    row = q[next_state]
    # A defaultdict omits its untried actions.
    if hasattr(row, "__missing__") or not hasattr(row, "__len__") or len(row) == 0:
        raise ValueError(
            f"q[{next_state!r}] must be a list or plain dict of every legal action, got {row!r}. "
            f"If there is none, {_TERMINATION_HINT}"
        )
    if method == "sarsa":
        if next_action is None or type(next_action) is bool:
            raise ValueError(
                f"Sarsa needs a next_action, which is never a flag, got {next_action}. "
                f"If the transition terminates, {_TERMINATION_HINT}"
            )
        _check_key("next_action", next_action, row)
    if isinstance(row, dict):
        return list(row.values()), list(row).index(next_action) if method == "sarsa" else None
    return row, next_action


def _check_field_order(q: _Table, log: list[_Transition], steps: list[Step]) -> None:
    """Reject a positional log in another layout. Only the whole log shows it, so undo the steps."""
    if any(is_named for _, _, _, _, _, is_named in log):
        return
    if _may_have_done_flags(log):
        cause = (
            "the fifth fields are all 0 or 1, like done flags, and one is not the action taken next"
        )
    elif _may_have_reward_last(log):
        cause = "each state is the previous third field, as in (state, action, next_state, reward)"
    else:
        return
    for step in reversed(steps):
        q[step.state][step.action] = step.old
    raise ValueError(
        f"the field order is ambiguous: {cause}. q is unchanged. Use the order {_FIELD_ORDER}, "
        "or name the fields state, action, reward, next_state, next_action and terminated"
    )


def _may_have_done_flags(log: list[_Transition]) -> bool:
    are_all_flags = all(
        next_action == 1 or (next_action == 0 and next_state is not None)
        for _, _, _, next_state, next_action, _ in log
    )
    return are_all_flags and any(
        next_state == state and next_action != action
        for (*_, next_state, next_action, _), (state, action, *_) in itertools.pairwise(log)
    )


def _may_have_reward_last(log: list[_Transition]) -> bool:
    """Test whether transitions start in the previous reward, and not the previous next state."""
    candidate_count = 0
    matches = []
    for (_, _, reward, next_state, _, _), (state, _, _, _, _, _) in itertools.pairwise(log):
        if state != log[0][0]:  # the first state may begin a new episode, in either order
            candidate_count += 1
            if state == reward and next_state not in (None, state):
                matches.append(state)
    # In a valid log, a few transitions or a few repeated states can match by coincidence.
    return len(matches) > max(10, 0.9 * candidate_count) and len(set(matches)) > 2


# ---- Dynamic programming (a copy may delete everything from here down) ----

_TERMINAL = sentinel("_TERMINAL")  # the next state of every outcome that terminates
type _Pair = tuple[Hashable, int]  # state, action
type _Predecessors = dict[Hashable, dict[_Pair, float]]  # probabilities, by next state
type _Policy = dict[Hashable, dict[int, float]]  # the probability of each action that it can take

# Each state's greedy action. None means to stop: to take no action, and so have value 0.
type _GreedyPolicy = dict[Hashable, int | None]

# An expected return, and its magnitude: the same return with every reward made positive. Rounding
# error is proportional to the magnitude, even where rewards cancel. A NamedTuple is slower here.
type _Value = tuple[float, float]
type _Values = dict[Hashable, _Value]
_NEGATIVE_INFINITY = (-math.inf, 0.0)
_RELATIVE_ERROR = 5e-14
_BACKUPS_PER_STATE = 6  # more would save evaluations, but on most grids not enough to save time
_OVERFLOW_MESSAGE = "returns overflow: episodes terminate too rarely, or rewards are too large"


class _LoopError(ValueError):
    """The undiscounted return is undefined, because a loop with nonzero rewards has no exit."""


def solve(world: World, *, gamma: float, epsilon: float = 0) -> Any:
    """Return the action values of the best epsilon-greedy policy, by policy iteration.

    world     a World with at most 2,000 states
    gamma     the discount factor
    epsilon   0 gives the table that Q-learning converges to; otherwise it is that of both Sarsas

    The table is a list if the states are 0 to n - 1, and otherwise a dict.

    At gamma=1, a loop with every reward 0 has value 0. An action has value -inf if no policy can
    then avoid a loop of negative mean reward. A loop of positive mean reward raises a ValueError,
    and so does an unavoidable loop whose rewards cancel.
    """
    gamma, epsilon = _parse_problem(world, gamma, epsilon)
    P = world.P
    predecessors = _find_predecessors(P)
    if gamma == 1:
        greedy = _find_proper_policy(P, predecessors, epsilon)
        if not _get_start_distribution(world).keys() <= greedy.keys():
            raise ValueError(
                f"gamma must be below 1 if every policy may never terminate, got {gamma}"
            )
        _check_improper_states(P, predecessors, greedy, epsilon)
    else:
        greedy = {state: 0 for state in P if P[state]}
    policy, values = _iterate_policy(P, predecessors, greedy, gamma, epsilon)
    q = _make_zero_table(_get_action_counts(world))
    for state, actions in P.items():
        q[state] = _merge_ties(_compute_row(actions, values, gamma))
    _check_ties(P, q, policy, values, gamma, epsilon)
    return q


def evaluate(world: World, q: _Table, *, gamma: float, epsilon: float = 0) -> float:
    """Return the expected discounted return from world.start of acting epsilon-greedily on q.

    world     a World with at most 2,000 states
    q         the table; tied greedy actions are equally likely
    gamma     the discount factor
    epsilon   the exploration probability; 0 evaluates the greedy policy

    At gamma=1, a loop with every reward 0 has value 0, and any other loop raises a ValueError.
    """
    gamma, epsilon = _parse_problem(world, gamma, epsilon)
    rows = _parse_table(q, _get_action_counts(world))
    start = _get_start_distribution(world)
    try:
        values = _evaluate_policy(world.P, _derive_policy(world.P, rows, epsilon, start), gamma)
    except _LoopError as error:
        raise ValueError(
            f"{error}, or sample episodes by calling train with q, alpha=0 and max_steps"
        ) from None
    return math.fsum(probability * values[state][0] for state, probability in start.items())


def _get_start_distribution(world: World) -> dict[Hashable, float]:
    return world.start if isinstance(world.start, dict) else {world.start: 1.0}


def _parse_problem(world: World, gamma: float, epsilon: float) -> tuple[float, float]:
    if not isinstance(world, World):
        raise ValueError(
            "world must be a World(P, start). For Gymnasium's lake, cliff or Taxi, use "
            f"World(env.unwrapped.P, env.unwrapped.initial_state_distrib). Got {world!r:.200}"
        )
    if len(world.P) > 2_000:
        raise ValueError(f"world must have at most 2,000 states, got {len(world.P)}")
    return _parse_unit_interval("gamma", gamma), _parse_unit_interval("epsilon", epsilon)


def _derive_policy(P: _Model, q: _Table, epsilon: float, starts: Iterable[Hashable]) -> _Policy:
    """Return the epsilon-greedy policy on q, over the states that it can reach from starts."""
    policy: _Policy = {}
    queue = list(starts)
    for state in queue:  # the queue grows during the loop
        if state not in policy:
            weights = policy_weights(q[state], epsilon=epsilon)
            policy[state] = {action: weight for action, weight in enumerate(weights) if weight}
            queue += [
                next_state
                for action in policy[state]
                for _, next_state, _, terminated in P[state][action]
                if not terminated
            ]
    return policy


# Proper policies: those that terminate with probability 1


def _find_predecessors(P: _Model) -> _Predecessors:
    """Return each (state, action) that can lead to each state or _TERMINAL, and its probability."""
    predecessors: _Predecessors = defaultdict(lambda: defaultdict(float))
    for state, actions in P.items():
        for action, outcomes in actions.items():
            for probability, next_state, _, terminated in outcomes:
                predecessors[_TERMINAL if terminated else next_state][state, action] += probability
    return predecessors


def _search_from_termination(
    predecessors: _Predecessors,
    actions: Mapping[Hashable, Container[int]],
    stop_states: Iterable[Hashable] = (),
) -> dict[Hashable, int]:
    """Return a rank for each state that can terminate or stop, in breadth-first order.

    _TERMINAL and stop_states have rank 0. A state's most probable predecessor is ranked first.
    """
    queue = [_TERMINAL, *stop_states]
    ranks = dict.fromkeys(queue, 0)
    for next_state in queue:  # the queue grows during the loop
        pairs = predecessors[next_state]
        for state, action in sorted(pairs, key=pairs.__getitem__, reverse=True):
            if state not in ranks and action in actions.get(state, ()):
                ranks[state] = len(ranks)
                queue.append(state)
    return ranks


def _remove_actions(
    P: _Model, predecessors: _Predecessors, pairs: list[_Pair], epsilon: float
) -> dict[Hashable, set[int]]:
    """Return each state's actions, less pairs and any that can lead to a state with none left."""
    remaining = {state: set(actions) for state, actions in P.items()}
    queue = pairs.copy()
    for state, action in queue:  # the queue grows during the loop
        if action in remaining[state]:
            # Exploration takes every action, so removing one removes them all.
            remaining[state] -= set(P[state]) if epsilon else {action}
            if not remaining[state]:
                queue += predecessors[state]
    return remaining


def _find_zero_reward_loops(
    P: _Model, predecessors: _Predecessors, epsilon: float
) -> list[Hashable]:
    """Return the states from which a policy can loop forever with every reward 0."""
    exits = [
        (state, action)
        for state, actions in P.items()
        for action, outcomes in actions.items()
        for _, _, reward, terminated in outcomes
        if terminated or reward != 0
    ]
    loop_actions = _remove_actions(P, predecessors, exits, epsilon)
    return [state for state in P if loop_actions[state]]


def _find_proper_policy(P: _Model, predecessors: _Predecessors, epsilon: float) -> _GreedyPolicy:
    """Return a proper policy on the states that have one. It stops in a loop of zero rewards."""
    stop_states = _find_zero_reward_loops(P, predecessors, epsilon)
    improper_pairs: list[_Pair] = []
    while True:
        actions = _remove_actions(P, predecessors, improper_pairs, epsilon)
        ranks = _search_from_termination(predecessors, actions, stop_states)
        pairs = [(state, action) for state in P if state not in ranks for action in actions[state]]
        if not pairs:
            return {
                state: _choose_initial_action(P, state, actions[state], ranks)
                for state in ranks
                if state is not _TERMINAL
            }
        improper_pairs += pairs


def _choose_initial_action(
    P: _Model, state: Hashable, actions: set[int], ranks: dict[Hashable, int]
) -> int | None:
    """Return an action that can reach a lower rank, or None at rank 0, where the policy stops.

    Any such action makes the policy proper. But one that advances only when it slips can make
    episodes so long that returns overflow, so take the one with the lowest expected next rank.
    """
    expected_ranks = {}
    for action in actions:
        outcomes = P[state][action]
        next_ranks = [
            0 if terminated else ranks[next_state] for _, next_state, _, terminated in outcomes
        ]
        if min(next_ranks) < ranks[state]:
            expected_ranks[action] = math.sumprod([outcome[0] for outcome in outcomes], next_ranks)
    return min(expected_ranks, key=expected_ranks.__getitem__, default=None)


def _check_improper_states(
    P: _Model, predecessors: _Predecessors, proper_states: Container[Hashable], epsilon: float
) -> None:
    """Raise a _LoopError unless -inf is the value of every state with no proper policy.

    Each loop among them must have a negative mean reward. If every state may stop, policy iteration
    chooses a loop only if its mean reward is positive. Each reward is increased slightly, so that
    it also chooses a loop whose rewards cancel.
    """
    increased = {
        state: {
            action: [
                (probability, next_state, reward + 1e-9 * abs(reward), terminated)
                for probability, next_state, reward, terminated in outcomes
            ]
            for action, outcomes in actions.items()
        }
        for state, actions in P.items()
        if actions and state not in proper_states
    }
    _iterate_policy(increased, predecessors, dict.fromkeys(increased), 1, epsilon)


# Policy evaluation


def _evaluate_policy(P: _Model, policy: _Policy, gamma: float) -> _Values:
    """Solve the Bellman equations exactly, by Gaussian elimination and back substitution."""
    equations = {state: _Equation(P[state], weights, gamma) for state, weights in policy.items()}
    values: _Values = {_TERMINAL: (0.0, 0.0)}
    for state in reversed(_eliminate_states(equations)):
        equation = equations[state]
        value, magnitude = _compute_weighted_sum(values, equation.coefficients)
        values[state] = value + equation.reward, magnitude + equation.magnitude
        if not math.isfinite(magnitude + equation.magnitude):
            raise ValueError(_OVERFLOW_MESSAGE)
    return values


def _compute_weighted_sum(values: _Values | list[_Value], weights: dict[Any, float]) -> _Value:
    return (
        math.sumprod(weights.values(), [values[key][0] for key in weights]),
        math.sumprod(weights.values(), [values[key][1] for key in weights]),
    )


class _Equation:
    """A Bellman equation: value = reward + the sum of coefficients[state] * that state's value."""

    def __init__(
        self, actions: dict[int, list[_Outcome]], weights: dict[int, float], gamma: float
    ) -> None:
        self.reward = self.magnitude = 0.0
        self.coefficients: dict[Hashable, float] = defaultdict(float)
        if gamma < 1:  # discounting is equivalent to terminating with probability 1 - gamma
            self.coefficients[_TERMINAL] = 1 - gamma
        for action, weight in weights.items():
            for probability, next_state, reward, terminated in actions[action]:
                probability *= weight
                self.reward += probability * reward
                self.magnitude += probability * abs(reward)
                self.coefficients[_TERMINAL if terminated else next_state] += gamma * probability

    def isolate_state(self, state: Hashable) -> None:
        """Remove the equation's own state from its right-hand side."""
        self.coefficients.pop(state, None)
        if not self.coefficients:  # a stop, or a loop with no exit
            if self.magnitude > 0:
                raise _LoopError(
                    f"the policy can loop at state {state!r} forever: use a gamma below 1"
                )
            self.coefficients[_TERMINAL] = 1.0  # no reward follows, as after termination
        # Sum the exits, because 1 - P(self-transition) loses precision when they are small.
        exit_probability = math.fsum(self.coefficients.values())
        if exit_probability == 0:  # underflow
            raise ValueError(_OVERFLOW_MESSAGE)
        self.reward /= exit_probability
        self.magnitude /= exit_probability
        for next_state in self.coefficients:
            self.coefficients[next_state] /= exit_probability

    def substitute_state(self, state: Hashable, equation: _Equation) -> None:
        """Replace a state on the right-hand side with that state's equation."""
        weight = self.coefficients.pop(state)
        self.reward += weight * equation.reward
        self.magnitude += weight * equation.magnitude
        coefficients = self.coefficients  # a local is faster, and this loop dominates the time
        for next_state, coefficient in equation.coefficients.items():
            coefficients[next_state] += weight * coefficient


def _eliminate_states(equations: dict[Hashable, _Equation]) -> list[Hashable]:
    """Rewrite each equation in terms of only the states eliminated after it, and return the order.

    Eliminating a state adds each of its terms to each equation that depends on it. Taking the
    state with the fewest such additions first (the Markowitz rule) keeps the equations short.
    """
    dependents = defaultdict(set)
    for state, equation in equations.items():
        for next_state in equation.coefficients:
            dependents[next_state].add(state)
    order = []
    heap = [(0, index, state) for index, state in enumerate(equations)]  # index breaks ties
    while heap:
        stored_cost, index, state = heapq.heappop(heap)
        equation = equations[state]
        dependents[state].discard(state)
        cost = len(dependents[state]) * len(equation.coefficients)
        if cost > stored_cost:
            heapq.heappush(heap, (cost, index, state))
            continue
        equation.isolate_state(state)
        for dependent in dependents[state]:
            equations[dependent].substitute_state(state, equation)
        for next_state in equation.coefficients:
            dependents[next_state] |= dependents[state]
            dependents[next_state].discard(state)
        order.append(state)
    return order


# Policy iteration


def _iterate_policy(
    P: _Model, predecessors: _Predecessors, greedy: _GreedyPolicy, gamma: float, epsilon: float
) -> tuple[_Policy, _Values]:
    """Return the best epsilon-greedy policy on the states of greedy, and its state values."""
    evaluated = []
    while greedy not in evaluated:  # so that rounding error cannot cause an endless cycle
        evaluated.append(greedy)
        policy = {
            state: _add_exploration(action, len(P[state]), epsilon)
            for state, action in greedy.items()
        }
        values = _evaluate_policy(P, policy, gamma)
        greedy = _improve_policy(P, predecessors, greedy, values, gamma, epsilon)
    return policy, values


@functools.lru_cache  # every backup calls this, and no caller modifies the result
def _add_exploration(greedy_action: int | None, n_actions: int, epsilon: float) -> dict[int, float]:
    """Return the probability of each action that can be taken, given the one greedy action."""
    if greedy_action is None:
        return {}
    weights = dict.fromkeys(range(n_actions), epsilon / n_actions) if epsilon else {}
    weights[greedy_action] = epsilon / n_actions + (1 - epsilon)
    return weights


def _improve_policy(
    P: _Model,
    predecessors: _Predecessors,
    greedy: _GreedyPolicy,
    values: _Values,
    gamma: float,
    epsilon: float,
) -> _GreedyPolicy:
    """Return a better policy, or an equal one if there is none.

    Each backup updates a value in place. If it improves, the state's predecessors join the queue,
    so that an improvement can propagate far before the next exact evaluation.
    """
    greedy = greedy.copy()
    values = values.copy()
    queue = deque(greedy)
    queued = set(greedy)
    for _ in range(_BACKUPS_PER_STATE * len(greedy)):
        if not queue:
            break
        state = queue.popleft()
        queued.remove(state)
        row = _compute_row(P[state], values, gamma)
        action = greedy[state]
        if action is None or _is_greater(max(row), row[action]):
            action = row.index(max(row))
        value = _compute_weighted_sum(row, _add_exploration(action, len(row), epsilon))
        if _is_greater(value, values[state]):
            greedy[state], values[state] = action, value
            for predecessor, _ in predecessors[state]:
                if predecessor in greedy and predecessor not in queued:
                    queue.append(predecessor)
                    queued.add(predecessor)
        elif greedy[state] is not None:  # exploration can hide a better action's small gain
            greedy[state] = action
    return greedy


def _compute_row(actions: dict[int, list[_Outcome]], values: _Values, gamma: float) -> list[_Value]:
    """Return each action's value. A next state that values lacks has value -inf."""
    row = []
    for outcomes in actions.values():
        value = magnitude = 0.0
        for probability, next_state, reward, terminated in outcomes:
            next_value, next_magnitude = (
                (0.0, 0.0) if terminated else values.get(next_state, _NEGATIVE_INFINITY)
            )
            value += probability * (reward + gamma * next_value)
            magnitude += probability * (abs(reward) + gamma * next_magnitude)
        row.append((value, magnitude))
    return row


def _is_greater(first: _Value, second: _Value) -> bool:
    """Test whether first exceeds second by more than rounding error."""
    first_value, first_magnitude = first
    second_value, second_magnitude = second
    return first_value - second_value > _RELATIVE_ERROR * (first_magnitude + second_magnitude)


def _merge_ties(row: list[_Value]) -> list[float]:
    """Raise each value to the highest in its row that differs from it only by rounding error."""
    upper_bounds = [value + _RELATIVE_ERROR * magnitude for value, magnitude in row]
    candidates = sorted(row)
    merged = [0.0] * len(row)
    # In this order, a candidate that is too high for one action is too high for all later ones.
    for action in sorted(range(len(row)), key=upper_bounds.__getitem__, reverse=True):
        while _is_greater(candidates[-1], row[action]):
            candidates.pop()
        merged[action], _ = candidates[-1]
    return merged


def _check_ties(
    P: _Model, q: _Table, policy: _Policy, values: _Values, gamma: float, epsilon: float
) -> None:
    """Reject false ties in q, whose small loss per step accumulates over a very long episode."""
    stops = {state: weights for state, weights in policy.items() if not weights}
    merged = _derive_policy(P, q, epsilon, policy) | stops
    if merged == policy:
        return
    merged_values = _evaluate_policy(P, merged, gamma)
    for state, (value, magnitude) in values.items():
        merged_value, merged_magnitude = merged_values[state]
        if abs(merged_value - value) > 1e-9 * max(magnitude, merged_magnitude):
            raise ValueError(
                "action values differ by less than float precision "
                f"(gamma={gamma}, epsilon={epsilon}): reduce gamma or epsilon"
            )


# ---- Checking a learner (a copy may delete everything from here down) ----

_ALPHA = 0.25  # unusual values, which expose a hard-coded hyperparameter
_GAMMA = 0.8
_EPSILON = 0.6
_TABLE_TOLERANCE = 1e-3  # allows for a table of 32-bit floats
_MAX_Z_SCORE = 6  # in a large sample, a correct learner almost never exceeds this
_TERMINAL_STATE = 2  # the agent acts only in states 0 and 1
_ENTRIES = list(itertools.product(range(3), range(4)))
type _Entry = tuple[int, int]  # state, action
type _Script = list[tuple[int, int, int]]  # the state, reward and next state of each step
type _Learner = Callable[..., object]


class _Trial(NamedTuple):
    """One call of learn. Its last steps may be truncated, and learn may stop there or continue."""

    episodes: list[_Script]
    truncated_step_count: int
    epsilon: float

    def make_error(self, message: str) -> AssertionError:
        arguments = f"episodes={len(self.episodes)}, alpha={_ALPHA}, gamma={_GAMMA}"
        call = f"learn(env, {arguments}, epsilon={self.epsilon})"
        return AssertionError(f"{message}\ncheck called {call}, by position")


class _LoggedTransition(NamedTuple):
    state: int
    action: int
    reward: int
    next_state: int
    terminated: bool
    truncated: bool


class _TrialResult(NamedTuple):
    trial: _Trial
    log: list[_LoggedTransition]
    next_actions: list[int]
    expected_tables: list[list[list[float]]]  # before each transition, and after the last
    actual_table: object
    mismatches: list[_Entry]
    repeats_seed: bool


def check(learn: _Learner, method: str) -> bool:
    """Return True if learn implements the method, and otherwise raise an AssertionError.

    learn    a function learn(env, episodes, alpha, gamma, epsilon) that starts from a table of
             zeros, runs exactly that many epsilon-greedy episodes, and returns its table, alone
             or first in a tuple
    method   "q-learning", "sarsa" or "expected-sarsa"

    env has three states and four actions. For a wrong table, the error shows a short run with the
    expected arithmetic. Bootstrapping on termination and repeating a seed give only a warning.
    """
    method = _parse_choice("method", method, _METHODS)
    repeats_seed = True
    for trial in _generate_trials():
        result = _run_trial(learn, trial, method)
        if result.mismatches:
            failure = _shrink_failure(learn, result, method)
            raise failure.trial.make_error(_format_failure(failure, method))
        _verify_action_selection(result)
        repeats_seed &= result.repeats_seed
    if repeats_seed:
        _warn_caller(
            "learn passes the same seed to env.reset in every episode, so Taxi would always start "
            "in the same state. Pass the seed only once, before the first episode."
        )
    episodes = [[(0, 8, 0)]] * 2  # state 0 is both terminal and nonterminal
    trials = [_Trial(episodes, truncated_step_count, 0.0) for truncated_step_count in (0, 1)]
    if any(_run_trial(learn, trial, method).mismatches for trial in trials):
        _warn_caller(
            "learn is wrong where a terminal observation is also a nonterminal one, as in "
            "Blackjack (not the cliff, the lake or Taxi). Use target = reward whenever "
            "terminated=True, even if truncated=True, and do not modify the next row."
        )
    return True


def _warn_caller(message: str) -> None:
    with warnings.catch_warnings():  # otherwise a loop over learners would warn only once
        warnings.warn(message, stacklevel=3)


def _generate_trials() -> Iterator[_Trial]:
    """Yield short trials, simplest first, a long one for exploration, then special cases.

    A short trial's terminal rewards are all equal, so that rows become tied, or all negative.
    """
    rng = Random(0)
    episode_counts = sorted([1, 2, 3, 4, 6, 8] * 4)
    cases = itertools.product((0, 1, 2), (False, True), episode_counts, (8, -8))
    for truncated_step_count, has_self_transitions, episode_count, terminal_reward in cases:
        # Greedy trials have no self-transitions. After one, a learner may choose its action before
        # or after the update, so either row's greedy action is correct.
        for epsilon in [_EPSILON] if has_self_transitions else [0.0, _EPSILON]:
            episodes = []
            for _ in range(episode_count):
                length = rng.choice([1, 1, 2, 3, 4])
                episodes.append(_make_script(rng, length, terminal_reward, has_self_transitions))
            yield _Trial(episodes, truncated_step_count, epsilon)
    yield _Trial([_make_script(rng, 3, terminal_reward=-8) for _ in range(4000)], 0, _EPSILON)
    for _ in range(24):  # like the lake's holes, these terminate with reward 0
        yield _Trial([_make_script(rng, 3, terminal_reward=0) for _ in range(8)], 0, _EPSILON)
    # Rewards -8 and 8 give a row that sums to 0 but is not all zeros. The leading rewards of 0 vary
    # the random samples of a learner that sets the same seed in every call.
    for zero_count in range(12):
        rewards = [0] * zero_count + [-8, 8, 8]
        yield _Trial([_make_script(rng, 1, reward) for reward in rewards], 0, epsilon=0.0)


def _make_script(
    rng: Random, length: int, terminal_reward: int, has_self_transitions: bool = False
) -> _Script:
    states = rng.choices([0, 1], k=length) if has_self_transitions else [0, 1, 0, 1][:length]
    rewards = [*rng.choices([4, 0, -4, -12], k=length - 1), terminal_reward]
    return list(zip(states, rewards, [*states[1:], _TERMINAL_STATE], strict=True))


class _EnvironmentUsageError(ValueError):
    """A call of step that the scripted environment does not allow."""


class _ScriptedEnvironment:
    """An environment that follows a trial's scripts for any actions, and logs each transition."""

    def __init__(self, trial: _Trial) -> None:
        self.observation_space = _Discrete(3, name="states")
        self.action_space = _Discrete(4, name="actions")
        self.trial = trial
        self.remaining_steps = deque(
            (state, reward, next_state, step_count == len(script))
            for script in trial.episodes
            for step_count, (state, reward, next_state) in enumerate(script, start=1)
        )
        self.log: list[_LoggedTransition] = []
        self.seeds: dict[int, int] = {}  # by the index of the step that follows the reset
        self.is_in_episode = False

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[int, object]:
        if seed is not None:
            self.seeds[len(self.log)] = seed
        self.is_in_episode = bool(self.remaining_steps)
        return self.remaining_steps[0][0] if self.is_in_episode else 0, {}

    def step(self, action: int) -> tuple[int, int, bool, bool, object]:
        if not self.is_in_episode:
            raise _EnvironmentUsageError(
                f"learn must run exactly {len(self.trial.episodes)} episode(s), each from reset "
                "until terminated, but it took a step outside them"
            )
        if action not in range(4):
            raise _EnvironmentUsageError(f"action must be 0, 1, 2 or 3, but learn took {action!r}")
        state, reward, next_state, terminated = self.remaining_steps.popleft()
        truncated = len(self.remaining_steps) < self.trial.truncated_step_count
        self.is_in_episode = not terminated
        self.log.append(
            _LoggedTransition(state, int(action), reward, next_state, terminated, truncated)
        )
        return next_state, reward, terminated, truncated, {}

    def close(self) -> None:
        """Do nothing. Scripts written for Gymnasium call this."""


def _call_learner(learn: _Learner, env: _ScriptedEnvironment) -> object:
    """Return the table that learn returns."""
    episode_count = len(env.trial.episodes)
    try:
        returned = learn(env, episode_count, _ALPHA, _GAMMA, env.trial.epsilon)
    except _EnvironmentUsageError as error:
        raise env.trial.make_error(str(error)) from error
    except Exception as error:
        raise env.trial.make_error(
            f"learn raised {error!r}\n"
            "env accepts no wrappers, and has only:\n"
            "    state, info = env.reset()\n"
            "    next_state, reward, terminated, truncated, info = env.step(action)\n"
            "    observation_space.n, action_space.n, .sample(), .seed(), close()"
        ) from error
    stopped_on_truncation = env.is_in_episode and env.log and env.log[-1].truncated
    if env.remaining_steps and not stopped_on_truncation:
        raise env.trial.make_error(
            f"learn must complete {episode_count} episode(s), "
            f"but it stopped after {len(env.log)} step(s)"
        )
    return returned[0] if isinstance(returned, tuple) else returned


def _run_trial(learn: _Learner, trial: _Trial, method: str) -> _TrialResult:
    """Call learn, and compare its table with the one that its transitions should give."""
    env = _ScriptedEnvironment(trial)
    actual_table = _call_learner(learn, env)
    actual_entries = _extract_entries(actual_table)
    last = env.log[-1]
    for last_next_action in range(4):  # truncation hides Sarsa's last choice, so accept any
        next_actions = [*(transition.action for transition in env.log[1:]), last_next_action]
        expected_tables = _compute_expected_tables(env.log, next_actions, method, trial.epsilon)
        mismatches = _find_mismatches(actual_entries, expected_tables[-1])
        if last.terminated or (last.state, last.action) not in mismatches:
            break
    repeats_seed = len(env.seeds) >= len(trial.episodes) and len(set(env.seeds.values())) == 1
    return _TrialResult(
        trial, env.log, next_actions, expected_tables, actual_table, mismatches, repeats_seed
    )


def _compute_expected_tables(
    log: list[_LoggedTransition], next_actions: list[int], method: str, epsilon: float
) -> list[list[list[float]]]:
    tables = [make_table(3, 4)]
    for transition, next_action in zip(log, next_actions, strict=True):
        q = [row.copy() for row in tables[-1]]
        next_row = None if transition.terminated else q[transition.next_state]
        target = _compute_target(method, next_row, next_action, epsilon, transition.reward, _GAMMA)
        update(q, transition.state, transition.action, target, alpha=_ALPHA)
        tables.append(q)
    return tables


def _find_mismatches(actual: dict[_Entry, float], expected: list[list[float]]) -> list[_Entry]:
    # Written with "not", so that NaN is a mismatch.
    return [
        (state, action)
        for state, action in _ENTRIES
        if not abs(actual.get((state, action), 0) - expected[state][action]) < _TABLE_TOLERANCE
    ]


def _extract_entries(q: Any) -> dict[_Entry, float]:
    """Return the action values that a learner's table contains. It may lack some or all of them."""
    if len(getattr(q, "columns", ())) == 4:  # in such a DataFrame, q[0] is an action's column
        return {}
    q = _convert_to_plain_dict(q)
    is_keyed_by_pair = isinstance(q, dict) and any(isinstance(key, tuple) for key in q)
    entries = {}
    for state, action in _ENTRIES:
        try:
            value = (
                q[state, action] if is_keyed_by_pair else _convert_to_plain_dict(q[state])[action]
            )
            entries[state, action] = float(value)
        except LookupError, TypeError:
            continue
    return entries


def _convert_to_plain_dict(items: Any) -> Any:
    """Convert a defaultdict or Counter to a dict, so that a missing key raises KeyError."""
    return dict(items) if hasattr(items, "__missing__") else items


def _shrink_failure(learn: _Learner, failure: _TrialResult, method: str) -> _TrialResult:
    """Search for a shorter failing trial, in which the faulty update is easier to identify."""
    rng = Random(0)
    has_self_transitions = any(step.state == step.next_state for step in failure.log)
    _, last_reward, _ = failure.trial.episodes[-1][-1]
    terminal_rewards = [abs(last_reward), -abs(last_reward)]
    for step_count in range(1, min(len(failure.log), 8) + 1):
        attempt_count = 4 * step_count  # longer trials have more variants
        for terminal_reward in terminal_rewards * attempt_count:
            episodes = []
            remaining = step_count
            while remaining:
                length = rng.randint(1, min(remaining, 4))
                episodes.append(_make_script(rng, length, terminal_reward, has_self_transitions))
                remaining -= length
            result = _run_trial(learn, failure.trial._replace(episodes=episodes), method)
            if result.mismatches:
                return result
    return failure


def _format_failure(result: _TrialResult, method: str) -> str:
    # Explain the mismatch that was updated earliest, because it may have caused the others.
    last_updates = {(step.state, step.action): index for index, step in enumerate(result.log)}
    entry = min(result.mismatches, key=lambda entry: last_updates.get(entry, -1))
    lines = [*_format_mismatch(result, entry, method), *_format_steps(result, entry, method)]
    return "\n".join(lines)


def _format_mismatch(result: _TrialResult, entry: _Entry, method: str) -> Iterator[str]:
    """Yield the entry's two values, and a cause only if the learner's table confirms it."""
    state, action = entry
    entries = _extract_entries(result.actual_table)
    expected = result.expected_tables[-1][state][action]
    actual = f"{entries[entry]:.6g}" if entry in entries else "no such entry"
    yield f"q[{state}][{action}]: expected {expected:.6g}, got {actual}"
    if entry not in entries:
        yield (
            "If learn wrote it, return the table alone or first in a tuple: a list, dict or array "
            f"with q[state][action] indexed by number. Got {result.actual_table!r:.200}"
        )
    elif result.trial.truncated_step_count:
        log = [step._replace(terminated=step.terminated or step.truncated) for step in result.log]
        tables = _compute_expected_tables(log, result.next_actions, method, result.trial.epsilon)
        if not _find_mismatches(entries, tables[-1]):
            yield (
                "learn does not bootstrap when truncated=True. "
                "Use target = reward only when terminated=True."
            )


def _format_steps(result: _TrialResult, entry: _Entry, method: str) -> Iterator[str]:
    """Yield the steps up to the one after the entry's last update, with its expected updates."""
    indices = [index for index, step in enumerate(result.log) if (step.state, step.action) == entry]
    if not indices:
        yield "No step took that action in that state, and a table starts at 0."
        indices = list(range(len(result.log)))  # any update may have written it by mistake
    for index, step in list(enumerate(result.log))[: indices[-1] + 2][-12:]:
        yield (
            f"step {index + 1}: state {step.state}, action {step.action}, "
            f"reward {step.reward}, next state {step.next_state}"
            + (", terminated" if step.terminated else "")
            + (", truncated" if step.truncated else "")
            + (", self-transition" if step.state == step.next_state else "")
        )
        if index in indices:
            yield from _format_expected_update(result, index, method)


def _format_expected_update(result: _TrialResult, index: int, method: str) -> Iterator[str]:
    state, action, reward, next_state, terminated, _ = result.log[index]
    before, after = result.expected_tables[index : index + 2]
    next_action = result.next_actions[index]
    epsilon = result.trial.epsilon
    next_row = None if terminated else before[next_state]
    source = f"the next row {_format_row(before[next_state])}"
    if next_row is None:
        source = "no next row"
    elif method == "expected-sarsa":
        source += f" with the weights {_format_row(policy_weights(next_row, epsilon=epsilon))}"
    elif method == "sarsa" and index == len(result.log) - 1:
        source += f" at any action, such as {next_action}"
    elif method == "sarsa":
        source += f" at the action taken next, {next_action}"
    next_value = _compute_target(method, next_row, next_action, epsilon, reward=0, gamma=1)
    old = before[state][action]
    td_error = f"{reward} + {_GAMMA} * {next_value:.6g} - {old:.6g}"
    yield f"    should read {source}"
    yield f"    should write {old:.6g} + {_ALPHA} * ({td_error}) = {after[state][action]:.6g}"


def _format_row(row: list[float]) -> str:
    return "[" + ", ".join(f"{value:.6g}" for value in row) + "]"


def _verify_action_selection(result: _TrialResult) -> None:
    """Require each non-greedy action to have probability epsilon / 4 at every step."""
    epsilon = result.trial.epsilon
    opportunity_counts = [0] * 4
    selection_counts = [0] * 4
    explored_action = None  # the action of the episode's previous step, if it was non-greedy
    repeats = []  # whether learn took that action again, at each step where it is still non-greedy
    for index, step in enumerate(result.log):
        row = result.expected_tables[index][step.state]
        threshold = max(row) - _TABLE_TOLERANCE
        non_greedy = [action for action in range(4) if row[action] < threshold]
        if epsilon == 0 and step.action in non_greedy:
            raise result.trial.make_error(
                f"step {index + 1} is not greedy: in state {step.state}, learn took action "
                f"{step.action}, and the row should be {_format_row(row)}. At epsilon 0, "
                "every action must be greedy"
            )
        for action in non_greedy:
            opportunity_counts[action] += 1
            selection_counts[action] += action == step.action
        if explored_action in non_greedy:
            repeats.append(step.action == explored_action)
        explored_action = step.action if step.action in non_greedy and not step.terminated else None
    counts = list(zip(selection_counts, opportunity_counts, strict=True))
    if any(
        abs(_compute_z_score(count, total, epsilon / 4)) > _MAX_Z_SCORE for count, total in counts
    ):
        frequencies = ", ".join(f"{count / (total or 1):.0%}" for count, total in counts)
        raise result.trial.make_error(
            f"at epsilon {epsilon}, a non-greedy action should have probability "
            f"epsilon / 4 = {epsilon / 4:.0%}, but actions 0 to 3 had frequencies {frequencies}"
        )
    # Compare with learn's own frequency, so that an inexact epsilon is not reported as this fault.
    frequency = sum(selection_counts) / (sum(opportunity_counts) or 1)
    if _compute_z_score(sum(repeats), len(repeats), frequency) > _MAX_Z_SCORE:
        raise result.trial.make_error(
            f"a non-greedy action had frequency {frequency:.0%}, but "
            f"{sum(repeats) / len(repeats):.0%} just after learn took it. Draw both the decision "
            "to explore and the random action at every step, not once for each episode"
        )


def _compute_z_score(count: int, sample_size: int, probability: float) -> float:
    """Return count's distance from its mean in standard deviations, or 0 for a small sample."""
    standard_deviation = math.sqrt(probability * (1 - probability) * sample_size)
    return (count - probability * sample_size) / standard_deviation if sample_size > 1000 else 0


# ---- Rendering and the command line (a copy may delete everything from here down) ----


def render(world: _Grid, q: _Table) -> str:
    """Draw the greedy policy of q on a grid from cliff_world or frozen_lake.

    An arrow is the greedy action, and + is a tie. [Brackets] mark the cells that the greedy policy
    can reach under the dynamics of world.
    """
    if not isinstance(world, _Grid):
        raise ValueError(
            "world must be a cliff_world() or frozen_lake(...), which also fit a table from "
            f"Gymnasium's cliff or lake, got {world!r:.200}"
        )
    rows = _parse_table(q, _get_action_counts(world))
    policy = _derive_policy(world.P, rows, 0, [world.start])
    reachable = {world.start} | {
        next_state
        for state, actions in policy.items()
        for action in actions
        for _, next_state, _, _ in world.P[state][action]
    }
    symbols = []
    for state, cell in enumerate(world.cells):
        greedy = greedy_actions(rows[state])
        arrow = world.arrows[greedy[0]] if len(greedy) == 1 else "+"
        symbol = cell if cell in "CGH" else arrow
        symbols.append(f"[{symbol}]" if state in reachable else f" {symbol} ")
    lines = itertools.batched(symbols, world.width, strict=True)
    return "\n".join("".join(line).rstrip() for line in lines)


class _Settings(NamedTuple):
    episodes: int
    runs: int
    alpha: float
    gamma: float
    epsilon: float
    seed: int


_CLIFF_DEFAULTS = _Settings(episodes=500, runs=1, alpha=0.5, gamma=1.0, epsilon=0.1, seed=0)
_LAKE_DEFAULTS = _Settings(episodes=1000, runs=1, alpha=0.1, gamma=0.99, epsilon=1.0, seed=0)
_OPTION_HELP = {
    "episodes": "episodes in each run",
    "runs": "runs to average; the first is drawn",
    "alpha": "step size, 0 to 1",
    "gamma": "discount factor, 0 to 1",
    "epsilon": "exploration probability, 0 to 1",
    "seed": "seed of the first run; later runs count up",
}


def _print_progress(text: str) -> None:
    if sys.stderr.isatty():  # padding erases the previous text, as some consoles lack escape codes
        print(f"{text:70}", end="\r", file=sys.stderr)


def _train_all_methods(world: _Grid, settings: _Settings) -> dict[str, list[Run]]:
    episodes, run_count, alpha, gamma, epsilon, first_seed = settings
    results = defaultdict(list)
    for method, index in itertools.product(_METHODS, range(run_count)):
        _print_progress(f"{method}, run {index + 1} of {run_count}")
        seed = first_seed + index
        run = train(
            world, method, episodes=episodes, alpha=alpha, gamma=gamma, epsilon=epsilon, seed=seed
        )
        results[method].append(run)
    return results


def _format_columns(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) + 2 for column in zip(*rows, strict=True)]
    return "\n".join(
        label.ljust(14) + "".join(map(str.rjust, cells, widths[1:], strict=True))
        for label, *cells in rows
    )


def _format_learning_curves(results: dict[str, list[Run]], episodes: int, bin_count: int) -> str:
    """Split the episodes into bins, and give each method's mean return in each bin."""
    edges = sorted({episodes * index // bin_count for index in range(bin_count + 1)})
    rows = [["to episode", *map(str, edges[1:])]]
    for method, runs in results.items():
        means = [
            sum(sum(run.returns[start:stop]) for run in runs) / (len(runs) * (stop - start))
            for start, stop in itertools.pairwise(edges)
        ]
        rows.append(
            [method, *(f"{mean:.3f}" if abs(mean) < 10 else f"{mean:.0f}" for mean in means)]
        )
    return _format_columns(rows)


def _is_proper(world: World, q: _Table, epsilon: float) -> bool:
    policy = _derive_policy(world.P, q, epsilon, [world.start])
    return policy.keys() <= _search_from_termination(_find_predecessors(world.P), policy).keys()


def _format_mean_return(world: World, tables: list[_Table], gamma: float, epsilon: float) -> str:
    """Give the mean expected return of the proper policies, and the count of the others."""
    returns = [
        evaluate(world, q, gamma=gamma, epsilon=epsilon)
        for q in tables
        if _is_proper(world, q, epsilon)
    ]
    if not returns:
        return "path loops"
    loop_count = len(tables) - len(returns)
    return f"{sum(returns) / len(returns):#.4g}" + (f" ({loop_count} looped)" if loop_count else "")


def _format_report(world: _Grid, settings: _Settings) -> str:
    gamma, epsilon = settings.gamma, settings.epsilon
    optimal_table = solve(world, gamma=gamma)
    epsilon_greedy_table = solve(world, gamma=gamma, epsilon=epsilon)
    results = _train_all_methods(world, settings)
    sections = [f"{method}\n{render(world, runs[0].q)}" for method, runs in results.items()]

    curves = _format_learning_curves(results, settings.episodes, bin_count=10)
    if len(curves.splitlines()[0]) > 80:
        curves = _format_learning_curves(results, settings.episodes, bin_count=5)
    sections.append(f"mean return while learning (undiscounted)\n{curves}")

    rows = [
        ["", *["learned table,", "exact table,"] * 2],
        ["", *["greedy"] * 2, *[f"epsilon {epsilon}"] * 2],
    ]
    for method, runs in results.items():
        learned = [run.q for run in runs]
        exact = [optimal_table if method == "q-learning" else epsilon_greedy_table]
        cases = [(learned, 0), (exact, 0), (learned, epsilon), (exact, epsilon)]
        cells = [
            _format_mean_return(world, tables, gamma, exploration) for tables, exploration in cases
        ]
        rows.append([method, *cells])
    title = "expected discounted return of the learned table, and of the exact table"
    sections.append(f"{title}\n{_format_columns(rows)}")
    return "\n\n".join(sections)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "tdref",
        usage=argparse.SUPPRESS,  # so that an error is one line
        description="Compare the three TD methods with the dynamic programming solution.",
        argument_default=argparse.SUPPRESS,  # the defaults depend on the world
    )
    parser.add_argument(
        "world", nargs="?", default="cliff", help="cliff (the default), lake or slippery-lake"
    )
    for option, description in _OPTION_HELP.items():
        default = getattr(_CLIFF_DEFAULTS, option)
        help_text = f"{description} (cliff {default}, lakes {getattr(_LAKE_DEFAULTS, option)})"
        parser.add_argument(f"--{option}", type=type(default), help=help_text)
    return parser


def _run_command() -> None:
    parser = _build_parser()
    arguments = vars(parser.parse_args())
    try:
        name = _parse_choice("world", arguments.pop("world"), ("cliff", "lake", "slippery-lake"))
        world = cliff_world() if name == "cliff" else frozen_lake(slippery=name != "lake")
        settings = (_CLIFF_DEFAULTS if name == "cliff" else _LAKE_DEFAULTS)._replace(**arguments)
        _parse_integer("episodes", settings.episodes, minimum=1)
        _parse_integer("runs", settings.runs, minimum=1)
        report = _format_report(world, settings)
    except ValueError as error:
        _print_progress("")
        parser.error(str(error))
    except KeyboardInterrupt:
        parser.exit(130, "\ntdref: interrupted\n")
    _print_progress("")
    print(f"{name}: [ ] marks the greedy path, + marks a tie")
    print(", ".join(f"{option} {value}" for option, value in settings._asdict().items()))
    print(f"\n{report}")


__all__ = [
    "Run",
    "Step",
    "World",
    "check",
    "choose_action",
    "cliff_world",
    "evaluate",
    "expected_sarsa_target",
    "expected_value",
    "frozen_lake",
    "greedy_actions",
    "make_table",
    "policy_weights",
    "q_learning_target",
    "render",
    "replay",
    "sarsa_target",
    "solve",
    "train",
    "update",
]

# A notebook cell is named "__main__" too, but its code does not come from __file__.
if __name__ == "__main__" and _run_command.__code__.co_filename == globals().get("__file__"):
    _run_command()
