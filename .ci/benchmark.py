"""Time tdref against its baselines: python .ci/benchmark.py [pair_count]

Needs gymnasium. msdm and rlax are timed too where they are installed. Both sides of a pair use the
same environment, are warmed up once, and alternate in order. Each ratio is the median over the
pairs, so it is robust to drift in the machine's speed. Steps are timed in process time, and
everything else in wall time.
"""

import os
import platform
import py_compile
import subprocess
import sys
import time
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from random import Random
from statistics import median

import gymnasium
import numpy as np
from baselines import EPSILON, METHODS, TRAINERS, LookupEnvironment, make_lookup_cliff
from value_iteration import solve_numpy, solve_python

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))
import tdref  # noqa: E402

BASELINES = [name for name in TRAINERS if name != "tdref" and find_spec(name.lower())]


def verify_learning():
    """Exit if a loop does not learn, because its speed would then be meaningless."""
    print(f"learning: each table's expected return on the cliff at epsilon {EPSILON}")
    world = tdref.cliff_world()
    for name in "tdref", *BASELINES:
        for method in METHODS:
            q, _ = TRAINERS[name](make_lookup_cliff(), method, episodes=500, gamma=1, seed=0)
            rows = [[float(q[state][action]) for action in range(4)] for state in range(37)]
            rows += tdref.make_table(11, 4)  # the cliff and the goal, where the agent never acts
            expected_return = tdref.evaluate(world, rows, gamma=1, epsilon=EPSILON)
            print(f"  {name:14}{method:15}{expected_return:6.1f}")
            if expected_return < -100:  # the optimal table gives -51, and a zero table -65,375
                sys.exit(f"{name} did not learn the cliff by {method}")


def compare_times(candidate, baseline, pair_count):
    """Each side maps a seed to a time. Return both medians, and that of baseline / candidate."""
    candidate(0)  # warm up, so that compilation and caching are not timed
    baseline(0)
    candidate_times = []
    baseline_times = []
    for seed in range(pair_count):
        sides = [(candidate, candidate_times), (baseline, baseline_times)]
        for measure, times in reversed(sides) if seed % 2 else sides:
            times.append(measure(seed))
    ratios = [baseline_times[index] / candidate_times[index] for index in range(pair_count)]
    return median(candidate_times), median(baseline_times), median(ratios)


def measure_seconds_per_step(name, env, method, episodes, gamma, seed):
    start_time = time.process_time()
    _, step_count = TRAINERS[name](env, method, episodes, gamma, seed)
    return (time.process_time() - start_time) / step_count


def measure_wall_seconds(function):
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def make_wall_timer(function, *arguments):
    """Return a side for compare_times that ignores the seed."""
    return lambda seed: measure_wall_seconds(partial(function, *arguments))


def run_python(*arguments):
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    command = [sys.executable, *arguments]
    subprocess.run(command, cwd=ROOT, env=environment, check=True, capture_output=True)


def make_cliff(height, width):
    return tdref.cliff_world(["." * width] * (height - 1) + ["S" + "C" * (width - 2) + "G"])


def make_taxi():
    env = gymnasium.make("Taxi-v4")
    return tdref.World(env.unwrapped.P, env.reset(seed=0)[0])


def make_random_world(n_states):
    """Each of four actions has three random next states, and no episode terminates."""
    rng = Random(0)

    def make_outcomes():
        return [(1 / 3, rng.randrange(n_states), rng.uniform(-1, 1), False) for _ in range(3)]

    return tdref.World([[make_outcomes() for _ in range(4)] for _ in range(n_states)], 0)


def time_cold_start(pair_count):
    py_compile.compile(tdref.__file__)  # as pip has done for each baseline
    print("cold start: a new process that imports, builds the cliff and trains all three methods")
    for name, *env_name in [[name] for name in BASELINES] + [["NumPy", "Gymnasium"]]:
        candidate = make_wall_timer(run_python, ".ci/baselines.py", "tdref", *env_name)
        baseline = make_wall_timer(run_python, ".ci/baselines.py", name, *env_name)
        candidate_time, baseline_time, ratio = compare_times(candidate, baseline, pair_count)
        label = " on ".join([name, *env_name])
        print(f"  {label:20}{baseline_time:6.3f} s against {candidate_time:.3f} s, {ratio:.2f}x")


def time_training(pair_count):
    cases = [
        ("cliff", tdref.cliff_world(), "CliffWalking-v1", 500, 1),
        ("slippery lake", tdref.frozen_lake(slippery=True), "FrozenLake-v1", 1000, 0.99),
        ("Taxi", make_taxi(), "Taxi-v4", 200, 0.99),
        ("12x40 cliff", make_cliff(12, 40), None, 30, 1),
    ]
    print("train: thousands of steps per second, and the ratio to each baseline")
    for case_name, world, gymnasium_id, episodes, gamma in cases:
        model = [list(actions.values()) for actions in world.P.values()]
        lookup_env = LookupEnvironment(model, world.start)
        comparisons = {name: (name, lookup_env) for name in BASELINES}
        if gymnasium_id:
            comparisons["NumPy on Gymnasium"] = "NumPy", gymnasium.make(gymnasium_id)
        for method in METHODS:
            results = {}
            for label, (name, env) in comparisons.items():
                candidate = partial(measure_seconds_per_step, "tdref", env, method, episodes, gamma)
                baseline = partial(measure_seconds_per_step, name, env, method, episodes, gamma)
                results[label] = compare_times(candidate, baseline, pair_count)
            speed = 1 / results["NumPy"][0] / 1000
            ratios = "".join(f"  {ratio:.3f}x {label}" for label, (*_, ratio) in results.items())
            print(f"  {case_name:14}{method:15}{speed:6.0f}{ratios}")


def time_solving(pair_count):
    cases = [
        ("slippery lake", tdref.frozen_lake(slippery=True), 0.99, 0),
        ("40x50 cliff", make_cliff(40, 50), 0.99, 0),
        ("40x50 cliff", make_cliff(40, 50), 0.99, 0.1),
        ("1,000 random states", make_random_world(1000), 0.9, 0),
    ]
    print("solve: seconds, and the ratio to value iteration")
    for name, world, gamma, epsilon in cases:
        solve = partial(tdref.solve, world, gamma=gamma, epsilon=epsilon)
        solution = solve()
        ratios = ""
        for label, iterate in {"Python": solve_python, "NumPy": solve_numpy}.items():
            np.testing.assert_allclose(iterate(world, gamma, epsilon), solution, rtol=0, atol=1e-9)
            baseline = make_wall_timer(iterate, world, gamma, epsilon)
            seconds, _, ratio = compare_times(make_wall_timer(solve), baseline, pair_count)
            ratios += f"  {ratio:.3f}x {label}"
        print(f"  {name:20}gamma {gamma:<5}epsilon {epsilon:<4}{seconds:7.3f}{ratios}")


def time_interfaces(repeat_count):
    def learn(env, episodes, alpha, gamma, epsilon):
        hyperparameters = dict(alpha=alpha, gamma=gamma, epsilon=epsilon)
        return tdref.train(env, "expected-sarsa", episodes=episodes, **hyperparameters).q

    jobs = {}
    for count in 3, 100_000:
        log = [(index % 48, index % 4, -1, (index + 1) % 48) for index in range(count)]
        arguments = tdref.make_table(48, 4), log, "expected-sarsa"
        jobs[f"replay, {count:,} transitions"] = partial(
            tdref.replay, *arguments, alpha=0.5, gamma=1, epsilon=0.1
        )
    worlds = {"cliff": make_cliff(4, 12), "12x40 cliff": make_cliff(12, 40), "Taxi": make_taxi()}
    for name, world in worlds.items():
        jobs[f"solve, {name}"] = solve = partial(tdref.solve, world, gamma=1, epsilon=0.1)
        jobs[f"evaluate, {name}"] = partial(tdref.evaluate, world, solve(), gamma=1, epsilon=0.1)
    jobs["check"] = partial(tdref.check, learn, "expected-sarsa")
    jobs["start Python"] = partial(run_python, "-c", "pass")
    jobs["start Python, import tdref"] = partial(run_python, "-c", "import tdref")
    for options in [], ["--runs", "20"], ["slippery-lake"]:
        jobs[" ".join(["python tdref.py", *options])] = partial(run_python, "tdref.py", *options)
    print(f"other interfaces: milliseconds of wall time, the median of {repeat_count}")
    for name, job in jobs.items():
        seconds = median(measure_wall_seconds(job) for _ in range(repeat_count))
        print(f"  {name:32}{seconds * 1000:9.2f}")


if __name__ == "__main__":
    pair_count = int(sys.argv[1]) if len(sys.argv) > 1 else 15
    print(platform.python_implementation(), platform.python_version(), end=", ")
    print(f"NumPy {np.__version__}, {platform.machine()}, {os.cpu_count()} cores")
    verify_learning()
    time_cold_start(pair_count)
    time_training(pair_count)
    time_solving(pair_count)
    time_interfaces(min(pair_count, 5))
