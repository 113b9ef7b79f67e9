"""The documents' recipes, with only the environment changed."""

import doctest
import random
import re
from math import sqrt
from statistics import fmean, stdev

import pytest

from helpers import execute_source, extract_code_block, import_gymnasium, parametrize_cases
from tdref import World, cliff_world, frozen_lake, render


def replace_once(pattern, replacement, source):
    result, count = re.subn(pattern, replacement, source)
    assert count == 1
    return result


def run_doctest_recipe(heading, **overrides):
    """Run a recipe with other values for some of its variables, and return its namespace."""
    recipe = extract_code_block("worked_examples.md", heading, "pycon")
    for name in overrides:
        recipe = replace_once(f">>> {name} = .*\n", "", recipe)
    namespace = dict(overrides)
    for example in doctest.DocTestParser().get_examples(recipe):
        exec(compile(example.source, heading, "single"), namespace)  # prints expressions' values
    return namespace


def run_script_recipe(document, heading, env):
    """Run a script with env in place of its own environment, and return its namespace."""
    source = extract_code_block(document, heading, "python")
    source = replace_once(r"gymnasium\.make\(.*\)|Cliff\(\)", "other_env", source)
    return execute_source(source, __name__="__main__", other_env=env)


def parse_last_line(capsys):
    return [float(word) for word in capsys.readouterr().out.splitlines()[-1].split()]


def make_gymnasium_env(env_id, **options):
    return import_gymnasium().make(env_id, **options)


def make_named_world():
    """It has no spaces, unequal action counts, and terminal states with no actions or no row."""
    P = {
        "start": [[(1, "middle", 0, False)], [(1, "end", 1, True)]],
        "middle": [[(1, None, 3, True)], [(1, "middle", -1, False)], [(1, "end", 0, True)]],
        "end": [],
    }
    return World(P, "start")


def sample_greedy_returns(env, q, episode_count):
    """Follow the greedy policy without tdref, until the environment ends each episode."""
    rng = random.Random(0)
    env.reset(seed=100)
    returns = []
    for _ in range(episode_count):
        state, _ = env.reset()
        rewards = []
        terminated = truncated = False
        while not (terminated or truncated):
            greedy = [action for action, value in enumerate(q[state]) if value == max(q[state])]
            state, reward, terminated, truncated, _ = env.step(rng.choice(greedy))
            rewards.append(reward)
        returns.append(sum(rewards))
    return returns


@parametrize_cases(
    "env_id, minimum_return",
    long_episodes=("FrozenLake8x8-v1", 0.6),
    tuples=("Blackjack-v1", -0.25),
)
def test_evaluation_recipe_matches_independent_loop(env_id, minimum_return, capsys):
    env = make_gymnasium_env(env_id)
    namespace = run_doctest_recipe("Evaluation during training", env=env)
    _, mean_return, _ = parse_last_line(capsys)
    returns = sample_greedy_returns(env, namespace["q"], 1000)
    standard_error = stdev(returns) * sqrt(1 / 1000 + 1 / len(namespace["run"].returns))
    assert mean_return == pytest.approx(fmean(returns), abs=3 * standard_error)
    assert mean_return > minimum_return


def test_evaluation_recipe_learns_without_time_limit(capsys):
    run_doctest_recipe("Evaluation during training", env=cliff_world())
    assert parse_last_line(capsys) == [5000, -13, 13]


def test_readme_script_learns_slippery_lake(capsys):
    run_script_recipe("README.md", "Use it with Gymnasium", make_gymnasium_env("FrozenLake-v1"))
    assert capsys.readouterr().out.split() == ["0.82", "0.82"]


def test_double_q_learning_respects_taxi_time_limit(capsys):
    taxi = make_gymnasium_env("Taxi-v4")
    env = import_gymnasium().wrappers.RecordEpisodeStatistics(taxi, buffer_length=10**6)
    run_doctest_recipe("Your own variant: Double Q-learning", env=env)
    assert max(env.length_queue) == taxi.spec.max_episode_steps
    assert parse_last_line(capsys) == [pytest.approx(7.93, abs=0.5)]


def test_double_q_learning_accepts_named_states(capsys):
    run_doctest_recipe("Your own variant: Double Q-learning", env=make_named_world())
    assert parse_last_line(capsys) == [3]


def test_stated_policy_recipe_accepts_named_states(capsys):
    policy = {"start": [0.5, 0.5], "middle": [0.2, 0.5, 0.3]}
    run_doctest_recipe("The value of a stated policy", world=make_named_world(), policy=policy)
    middle_value = (0.2 * 3 + 0.5 * -1) / (1 - 0.5 * 0.9)
    assert parse_last_line(capsys) == [round(0.5 * 0.9 * middle_value + 0.5 * 1, 5)]


@parametrize_cases(
    "heading, env_id",
    homework=("A homework file", "Blackjack-v1"),
    slides=("Grading the slides' run on Gymnasium", "FrozenLake-v1"),
)
def test_script_repeats_run_in_stochastic_env(heading, env_id, capsys):
    outputs = []
    for _ in range(2):
        run_script_recipe("worked_examples.md", heading, make_gymnasium_env(env_id))
        outputs.append(capsys.readouterr().out)
    assert outputs[0] == outputs[1] != ""


@parametrize_cases("slippery", slippery=True, deterministic=False)
def test_slides_script_draws_given_lake(slippery, capsys):
    layout = ["SFGFFF", "FFFFFF"]
    env = make_gymnasium_env("FrozenLake-v1", desc=layout, is_slippery=slippery)
    q = run_script_recipe("worked_examples.md", "Grading the slides' run on Gymnasium", env)["q"]
    assert capsys.readouterr().out.startswith(render(frozen_lake(layout, slippery=slippery), q))


def test_cartpole_script_requires_bins_for_every_observation():
    env = make_gymnasium_env("Acrobot-v1")  # its observations have six numbers
    with pytest.raises(ValueError, match="longer"):
        run_script_recipe("worked_examples.md", "CartPole, with continuous observations", env)
