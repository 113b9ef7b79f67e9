"""Valid input is accepted in each of its forms, and an error names the cause of invalid input."""

import json
import random
import re
from collections import defaultdict, namedtuple
from functools import partial
from itertools import product
from math import inf, nan
from types import MappingProxyType, SimpleNamespace

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from helpers import (
    FIELD_NAMES,
    TERMINATING_OUTCOMES,
    import_gymnasium,
    import_numpy,
    import_pandas,
    make_named_transition,
    make_stub_env,
    make_two_row_cliff,
    parametrize_cases,
    parametrize_method,
    replay_with_defaults,
)
from tdref import (
    World,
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
from test_tdref import (
    HYPERPARAMETERS,
    RecordingWorld,
    approx,
    make_single_state_world,
    make_transition,
    methods,
    rows,
    train_with_defaults,
)

# ---- Valid input ----


def make_env_with_spaces(observation_space, action_space):
    return SimpleNamespace(observation_space=observation_space, action_space=action_space)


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
    spaced = frame.rename(columns={"next_state": "next state"})
    assert replay_with_defaults(*spaced.to_dict("records")) == expected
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
    assert replay_with_defaults(*frame.to_dict("records"), method="sarsa") == expected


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
    negative_state=("^state.*negative", lambda: update([[0], [0]], -1, 0, 1, alpha=1)),
    negative_action=("^action.*negative", lambda: update([[0, 0]], 0, -1, 1, alpha=1)),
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


@pytest.mark.parametrize("field", ["state", "action", "next_state", "next_action"])
@pytest.mark.parametrize("unknown", ["T", 7, (0, 1)])
@parametrize_cases(
    "make_q, state, action",
    named=(lambda: {"A": {"go": 0}}, "A", "go"),
    dict_of_lists=(lambda: {"A": [0]}, "A", 0),
    indexed=(lambda: [[0]], 0, 0),
)
def test_replay_error_names_unknown_state_or_action(make_q, state, action, unknown, field):
    transition = dict(state=state, action=action, reward=1, next_state=state, next_action=action)
    q = make_q()
    with pytest.raises(ValueError, match=re.escape(f" {field} {unknown!r}")) as caught:
        replay_with_defaults(transition | {field: unknown}, q=q, method="sarsa")
    assert ("next_state=None" in str(caught.value)) == (field == "next_state")
    assert q == make_q()


@pytest.mark.parametrize("field", ["state", "action", "next_state", "next_action"])
@pytest.mark.parametrize("index", [(-1,), (0, 1), [1], "1", -1], ids=repr)
@parametrize_cases("convert_table", list=list, array=lambda rows: import_numpy().array(rows))
def test_replay_requires_int_to_index_list_or_array(convert_table, index, field):
    transition = dict(state=0, action=0, reward=1, next_state=1, next_action=0) | {field: index}
    q = convert_table([[0.0, 0.0], [5.0, 9.0]])
    with pytest.raises(ValueError, match=re.escape(f" {field} {index!r}") + ".* nonnegative int"):
        replay_with_defaults(transition, q=q, method="sarsa")
    assert list(q[0]) == [0, 0]


@parametrize_method
@parametrize_cases(
    "make_q, state, action, next_state",
    named=(lambda: {"B": {"east": 0}, "C": {"east": 0}}, "B", "east", "C"),
    indexed=(lambda: [[0], [0]], 0, 0, 1),
)
@pytest.mark.parametrize("reward", [-1, 10, 0.5])
def test_reward_last_error_gives_field_order(reward, make_q, state, action, next_state, method):
    transition = make_transition(method, state, action, next_state, reward, action)
    with pytest.raises(ValueError, match=r"\(state, action, reward, next_state\)"):
        replay_with_defaults(transition, q=make_q(), method=method)


@parametrize_method
@pytest.mark.parametrize("terminal_rows", [{}, {"T": None}, {"T": 0}, {"T": {}}])
def test_replay_error_explains_unmarked_termination(terminal_rows, method):
    q = {"A": {"go": 0}} | terminal_rows
    with pytest.raises(ValueError, match=r"'T'.*next_state=None"):
        replay_with_defaults(make_transition(method, "A", "go", 1, "T", "go"), q=q, method=method)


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
    missing_next_state=(r"next_state in P\[0\]\[0\].*got 1", [[[(1, 1, 0, False)]]]),
    next_state_without_actions=("next_state.*terminated.*got 1", [[[(1, 1, 0, False)]], []]),
    unhashable_next_state=(r"next_state.*got \[0, 1\]", [[[(1, [0, 1], 0, False)]]]),
)
def test_model_errors_name_cause(cause, P):
    with pytest.raises(ValueError, match=cause):
        World(P, 0)


@parametrize_cases(
    "outcomes",
    three_fields=[(1, 0, 1)],
    five_fields=[(1, 0, 1, True, False)],
    second_outcome=[(0.5, 0, 1, True), (0.5, 0, 1)],
    no_list=(1, 0, 1, True),
    next_state_first=[("a", 1.0, 5, False)],
    string_reward=[(1, 0, "5", True)],
    missing_reward=[(1, 0, None, True)],
    dict_outcome=[dict(probability=1, next_state=0, reward=1, terminated=True)],
    probabilities_by_state={"left": 0.5, "right": 0.5},
    row_of_matrix=[0.5, 0.5],
    next_state_alone=0,
)
def test_malformed_outcome_error_names_entry_and_fields(outcomes):
    cause = r"^P\['a'\]\[1\] .*\(probability, next_state, reward, terminated\)"
    for first_outcomes in TERMINATING_OUTCOMES, [(1, "a", 0, False)]:  # "a" may look absorbing
        with pytest.raises(ValueError, match=cause):
            World({"a": [first_outcomes, outcomes]}, "a")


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
    negative_probability=("nonnegative", {0: 1.5, 1: -0.5}),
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


@pytest.mark.parametrize("layout", ["S.G", "S.."])
def test_loop_error_suggests_only_valid_fixes(layout):
    cliff, q = cliff_world(layout), [[1, 0, 0, 0] for _ in range(3)]
    with pytest.raises(ValueError, match=r"gamma below 1.*train.*alpha=0.*max_steps") as caught:
        evaluate(cliff, q, gamma=1)
    assert "epsilon" not in str(caught.value)  # that would evaluate a different policy
    assert evaluate(cliff, q, gamma=0.5) == approx(-2)
    assert train_with_defaults(cliff, q=q, alpha=0, epsilon=0, max_steps=9).returns == [-9]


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
        "^the policy can loop at state 0.*gamma below 1$",
        lambda: solve(make_single_state_world((0, True), (1, False)), gamma=1),
    ),
    overflow=("too rarely", lambda: solve(make_two_row_cliff(1000), gamma=1, epsilon=1)),
    false_ties=("float precision", lambda: solve(make_two_row_cliff(44), gamma=1, epsilon=0.9)),
)
def test_tool_errors_name_cause(cause, call):
    with pytest.raises(ValueError, match=cause):
        call()
