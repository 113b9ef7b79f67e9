"""The examples and claims in README.md and worked_examples.md."""

import pickle
import random
import re
from collections import Counter, defaultdict
from copy import deepcopy
from functools import partial
from itertools import product
from statistics import fmean

import pytest

from helpers import (
    assert_doctests_pass,
    execute_source,
    extract_code_block,
    import_gymnasium,
    import_numpy,
    parametrize_cases,
    parametrize_method,
    read_after_heading,
    read_document,
    run_python,
    skip_under_mutmut,
)
from learners import UPDATE_FAULTS, Learner, Transition
from tdref import (
    check,
    cliff_world,
    evaluate,
    frozen_lake,
    greedy_actions,
    solve,
    train,
)
from test_tdref import METHODS, approx, is_within_binomial_tolerance, train_with_defaults


@pytest.mark.parametrize("name", ["README.md", "worked_examples.md"])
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
    assert capsys.readouterr().out.split() == ["7.92", "7.93"]


def test_slides_recipe_output_matches_document(capsys):
    import_gymnasium()
    heading = "Grading the slides' run on Gymnasium"
    execute_source(extract_code_block("worked_examples.md", heading, "python"))
    assert capsys.readouterr().out == extract_code_block("worked_examples.md", heading, "text")


def test_cartpole_recipe_learns_to_balance(capsys):
    import_gymnasium()
    heading = "CartPole, with continuous observations"
    env = execute_source(extract_code_block("worked_examples.md", heading, "python"))["env"]
    assert float(capsys.readouterr().out) > 100
    random_run = train_with_defaults(env, episodes=500, epsilon=1, seed=0)
    assert fmean(random_run.returns) == pytest.approx(22, abs=2)


def test_cliff_figure_has_labelled_curves(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib").use("agg")  # so that no window opens
    monkeypatch.chdir(tmp_path)
    source = extract_code_block("worked_examples.md", "The cliff figure", "python")
    plt = execute_source(source)["plt"]
    axes = plt.gca()
    plt.close()
    assert (tmp_path / "cliff.png").exists()
    assert axes.get_autoscaley_on()  # fixed limits would hide another environment's curves
    assert axes.get_xlabel()
    assert axes.get_ylabel()
    assert [text.get_text() for text in axes.get_legend().get_texts()] == METHODS
    q_learning, sarsa, expected_sarsa = [line.get_ydata()[-300:] for line in axes.get_lines()]
    assert max(q_learning) < min(sarsa)
    assert fmean(sarsa) < fmean(expected_sarsa)


EXAMPLE_TABLE = [[0, 0, 1, 0], [-6, -2, -10, -2]]


def compute_example_update(learner, terminated, copy_table=deepcopy):
    """Apply the learner's update to the transition under "I got a different number"."""
    learner.q = copy_table(EXAMPLE_TABLE)
    learner.alpha, learner.gamma, learner.epsilon = 0.1, 0.9, 0.3
    reward = 6 if terminated else 4
    step = Transition(0, 2, reward, 1, next_action=0, terminated=terminated, truncated=True)
    learner.update_value(step, learner.compute_target(step))
    return learner.q[0][2]


@parametrize_method
@parametrize_cases(
    "heading, terminated",
    truncated=("A truncated transition", False),
    terminated=("A terminated transition", True),
)
def test_fault_table_is_correct_and_unambiguous(heading, terminated, method):
    section = read_after_heading("worked_examples.md", heading).split("\n#")[0]
    _, _, *lines = [line for line in section.splitlines() if line.startswith("|")]
    correct = compute_example_update(Learner(method), terminated)
    listed_values = []
    for line in lines:
        *cells, name = [cell.strip() for cell in line.strip("|").split("|")]
        learner_class = Learner if name == "**correct**" else UPDATE_FAULTS[name].learner_class
        listed = cells[METHODS.index(method)]
        actual = compute_example_update(learner_class(method), terminated)
        assert actual == approx(float(listed) if listed else correct), name
        if listed:
            listed_values.append(listed)
    assert len(listed_values) > 2
    assert len(set(listed_values)) == len(listed_values)


@parametrize_method
@parametrize_cases("terminated", truncated=False, terminated=True)
def test_integer_array_drops_fraction_of_example(terminated, method):
    assert compute_example_update(Learner(method), terminated, import_numpy().array) in (0, 1)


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


def test_own_class_repeats_run_with_named_states():
    class CoinEnvironment:
        def reset(self, seed=None):
            if seed is not None:
                self.rng = random.Random(seed)
            return "start", {}

        def step(self, action):
            side = self.rng.choice(["heads", "tails"])
            return side, action, side == "heads", False, {}

    table_source = re.search(r"`(defaultdict\(.*?)`", read_document("README.md"))[1]
    tables = [eval(table_source, {"defaultdict": defaultdict, "n_actions": 2}) for _ in range(2)]
    first, second = [
        train_with_defaults(CoinEnvironment(), episodes=100, seed=0, q=q) for q in tables
    ]
    assert first == second
    assert greedy_actions(first.q["start"]) == greedy_actions(first.q["tails"]) == [1]


@pytest.mark.parametrize(
    "gamma, uses_argmax, probability", [(0.99, False, 0.74), (1, False, 0.53), (1, True, 0.74)]
)
def test_time_limit_reduces_lake_success(gamma, uses_argmax, probability):
    lake = frozen_lake(slippery=True)
    q = solve(lake, gamma=gamma)
    if uses_argmax:
        q = [[action == row.index(max(row)) for action in range(4)] for row in q]
    run = train(
        lake, "sarsa", episodes=5000, alpha=0, gamma=1, epsilon=0, seed=0, q=q, max_steps=100
    )
    assert is_within_binomial_tolerance(probability, sum(run.returns), 5000)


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
