"""The ways to copy, shorten and paste tdref.py that the README describes."""

import ast
import inspect
import re
from pathlib import Path

import pytest

import tdref
from helpers import (
    assert_doctests_pass,
    execute_source,
    parametrize_cases,
    run_python,
    skip_under_mutmut,
)
from tdref import World, check, evaluate, replay, solve, train
from test_tdref import HYPERPARAMETERS

SOURCE = Path(tdref.__file__).read_text()


def train_with_copy(namespace):
    return namespace["train"](
        namespace["cliff_world"](), "sarsa", episodes=9, seed=0, **HYPERPARAMETERS
    )


def remove_check_lines(source):
    return re.sub(r"(?m)^ +_check.*\n", "", source)


@skip_under_mutmut
def test_ascii_copy_needs_only_standard_library(tmp_path):
    (tmp_path / "tdref.py").write_text(SOURCE, encoding="ascii")
    result = run_python("-S", "tdref.py", cwd=tmp_path)
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout == run_python("tdref.py").stdout


@skip_under_mutmut
def test_copy_without_checks_trains_identically():
    namespace = execute_source(remove_check_lines(SOURCE))
    assert train_with_copy(namespace) == train_with_copy(vars(tdref))


@skip_under_mutmut
def test_core_functions_pass_doctests_alone():
    namespace = execute_source(remove_check_lines(SOURCE).split("# ==== Training")[0])
    functions = [namespace[name] for name in tdref.__all__ if name in namespace]
    assert len(functions) == 9
    for function in functions:
        assert_doctests_pass(function.__doc__, dict(namespace))


@skip_under_mutmut
def test_shortened_copy_defines_all_used_names():
    markers = list(re.finditer("(?m)^# ----", SOURCE))
    assert len(markers) == 3
    for marker in markers:
        source = SOURCE[: marker.start()]
        used = {node.id for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)}
        assert used & vars(tdref).keys() <= execute_source(source).keys()


@skip_under_mutmut
def test_exports_match_public_definitions():
    defined = re.findall(r"(?m)^(?:def|class|type) ([^_]\w*)", SOURCE)
    assert sorted(tdref.__all__) == sorted(defined)


@skip_under_mutmut
@pytest.mark.parametrize("function", [train, replay, solve, evaluate, check, World])
def test_docstring_lists_every_parameter(function):
    for name in inspect.signature(function).parameters:
        assert re.search(f"(?m)^{name}  ", inspect.getdoc(function))


@skip_under_mutmut
@parametrize_cases("variables", without_file={}, with_file={"__file__": "tdref.py"})
def test_notebook_cell_does_not_run_command(variables, capsys):
    exec(compile(SOURCE, "<cell>", "exec"), {"__name__": "__main__", **variables})
    assert capsys.readouterr() == ("", "")


@skip_under_mutmut
def test_pasted_copy_tolerates_common_variable_names():
    namespace = execute_source(SOURCE)
    namespace.update(index=0, floor=0, product=0, prod=0, numbers=0, random=0)
    assert train_with_copy(namespace) == train_with_copy(vars(tdref))
