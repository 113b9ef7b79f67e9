"""replay on long logs, and on logs whose fields are in another order."""

import random
from collections.abc import Sequence

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from helpers import FIELD_NAMES, make_named_transition, parametrize_cases, replay_with_defaults
from tdref import World, choose_action, frozen_lake, make_table, replay, sarsa_target, update
from test_tdref import HYPERPARAMETERS, make_transition, methods, seeds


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
