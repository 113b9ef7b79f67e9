"""render, and the command python tdref.py."""

import os
import shlex
import signal
import subprocess
import sys
from select import select
from statistics import fmean

import pytest

from helpers import PROJECT_DIRECTORY, parametrize_cases, run_python, skip_under_mutmut
from tdref import cliff_world, evaluate, frozen_lake, render, solve, train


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
    process = subprocess.Popen(command, cwd=PROJECT_DIRECTORY, stderr=writer)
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
