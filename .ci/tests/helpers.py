"""What several test files share, apart from what they import from the specification."""

import doctest
import os
import re
import subprocess
import sys
from collections import namedtuple
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from tdref import cliff_world, replay
from test_tdref import HYPERPARAMETERS, METHODS

PROJECT_DIRECTORY = Path(__file__).parents[2]
FIELD_NAMES = "state action reward next_state next_action"
TERMINATING_OUTCOMES = [(1, 0, 0, True)]

import_numpy = partial(pytest.importorskip, "numpy")
import_pandas = partial(pytest.importorskip, "pandas")
import_gymnasium = partial(pytest.importorskip, "gymnasium")

parametrize_method = pytest.mark.parametrize("method", METHODS)
skip_under_mutmut = pytest.mark.skipif(
    "MUTANT_UNDER_TEST" in os.environ, reason="needs the source of tdref.py, which mutmut rewrites"
)


def parametrize_cases(parameters, /, **cases):
    """Run a test once for each keyword argument, whose name is the id of that case."""
    return pytest.mark.parametrize(parameters, list(cases.values()), ids=list(cases))


def make_stub_env(reset=(0, {}), step=(0, 1, True, False, {})):
    """The environment has only reset and step, which always return these results."""
    return SimpleNamespace(reset=lambda seed=None: reset, step=lambda action: step)


def make_two_row_cliff(width):
    return cliff_world(["." * width, "S" + "C" * (width - 2) + "G"])


def make_named_transition(field_names, *fields):
    return namedtuple("Transition", field_names)(*fields)


def replay_with_defaults(*transitions, q=None, method="q-learning", **overrides):
    q = [[1, 2], [3, 4]] if q is None else q
    return replay(q, transitions, method, **{**HYPERPARAMETERS, **overrides})


def run_python(*arguments, cwd=PROJECT_DIRECTORY):
    return subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True)


def execute_source(source, **variables):
    """Run the source as a module with these global variables, and return its namespace."""
    namespace = {"__name__": "copy", **variables}
    exec(source, namespace)
    return namespace


def read_document(name):
    return (PROJECT_DIRECTORY / name).read_text()


def read_after_heading(name, heading):
    _, text = read_document(name).split(f"# {heading}\n")
    return text


def extract_code_block(name, heading, language):
    """Return the first block in this language after the heading."""
    return re.search(f"```{language}\n(.*?)```", read_after_heading(name, heading), re.DOTALL)[1]


def assert_doctests_pass(text, namespace):
    examples = doctest.DocTestParser().get_doctest(text, namespace, "examples", None, 0)
    result = doctest.DocTestRunner().run(examples)
    assert result.attempted > 0
    assert result.failed == 0
