"""check: its verdicts, its warnings and its messages."""

import re
import warnings
from collections import Counter, defaultdict, namedtuple
from functools import partial
from itertools import batched, count, product
from math import sqrt
from statistics import fmean

import pytest

from helpers import (
    import_numpy,
    import_pandas,
    parametrize_cases,
    parametrize_method,
    skip_under_mutmut,
)
from learners import (
    LOOP_FAULTS,
    RARE_FAULTS,
    UPDATE_FAULTS,
    BootstrapOnTermination,
    BootstrapOnTruncatedTermination,
    Learner,
    RandomActionAtZeroSum,
    Transition,
)
from tdref import check, make_table, train, update
from test_tdref import METHODS, compute_target

# ---- Correct learners ----


class FirstMaximizer(Learner):
    def choose_greedy_action(self, row):
        return row.index(max(row))


class RandomActionAtZeroRow(Learner):
    def choose_action(self, row):
        return super().choose_action(row) if any(row) else self.choose_random_action()


class ChoiceBeforeUpdate(Learner):
    def choose_action_after_update(self, step):
        return step.next_action


class ContinuesAfterTruncation(Learner):
    def is_done(self, step):
        return step.terminated


class TenStepLimit(Learner):
    max_steps = 10


class Float32Table(Learner):
    def make_table(self):
        return import_numpy().zeros((3, 4), "float32")


def make_converting_learner(convert_result, method):
    """Return a correct learner whose result is convert_result(q, returns)."""
    learner = Learner(method)
    return lambda *arguments: convert_result(*learner(*arguments))


def convert_to_pair_keys(q, returns):
    return {(state, action): q[state][action] for state in q for action in range(4)}


def remove_untried_actions(q, returns):
    return {
        state: Counter({action: value for action, value in enumerate(row) if value})
        for state, row in q.items()
    }


def average_each_thousand(q, returns):
    if len(returns) < 1000:
        return q, []
    return q, [fmean(batch) for batch in batched(returns, 1000, strict=True)]


@parametrize_method
@parametrize_cases(
    "make_learner",
    default=Learner,
    first_maximizer=FirstMaximizer,
    random_at_zero_row=RandomActionAtZeroRow,
    choice_before_update=ChoiceBeforeUpdate,
    continues_after_truncation=ContinuesAfterTruncation,
    ten_step_limit=TenStepLimit,
    batched_returns=partial(make_converting_learner, average_each_thousand),
    pair_keys=partial(make_converting_learner, convert_to_pair_keys),
    sparse_table=partial(make_converting_learner, remove_untried_actions),
    float32=Float32Table,
)
@pytest.mark.filterwarnings("error")
def test_check_accepts_correct_learner(make_learner, method):
    assert check(make_learner(method), method.title())


class ReseedingLearner(FirstMaximizer):
    """It uses each optional part of Gymnasium's interface that check's environment has."""

    def __call__(self, *arguments):
        q, _ = super().__call__(*arguments)
        self.env.close()
        return q

    def reset_env(self, episode):
        self.rng.seed(episode)
        self.env.action_space.seed(episode)
        return self.env.reset(seed=episode, options={})[0]

    def choose_random_action(self):
        return self.env.action_space.sample()


@parametrize_method
@pytest.mark.filterwarnings("error")
def test_check_accepts_reseeding_learner(method):
    assert check(ReseedingLearner(method), method)


def wrap_train(method):
    def learn(env, episodes, alpha, gamma, epsilon):
        return train(
            env, method, episodes=episodes, alpha=alpha, gamma=gamma, epsilon=epsilon, seed=0
        )

    return learn


@parametrize_method
def test_check_accepts_train(method):
    assert check(wrap_train(method), method)


# ---- Warnings ----


class SeedAtEveryReset(Learner):
    def reset_env(self, episode):
        return self.env.reset(seed=42)[0]


class SeedBeforeEveryReset(Learner):
    def reset_env(self, episode):
        self.env.reset(seed=42)
        return super().reset_env(episode)


class SeedOnce(Learner):
    def __call__(self, env, *arguments):
        env.reset(seed=42)
        return super().__call__(env, *arguments)


class SeedIncremented(Learner):
    def reset_env(self, episode):
        return self.env.reset(seed=42 + episode)[0]


@parametrize_cases(
    "learner_class, warning_count",
    every_reset=(SeedAtEveryReset, 1),
    before_every_reset=(SeedBeforeEveryReset, 1),
    once=(SeedOnce, 0),
    incremented=(SeedIncremented, 0),
)
def test_check_warns_of_repeated_seed(learner_class, warning_count):
    with warnings.catch_warnings(record=True, action="default") as caught:
        assert check(learner_class("sarsa"), "sarsa")
    assert ["same seed" in str(warning.message) for warning in caught] == [True] * warning_count


parametrize_terminal_bootstrap = parametrize_cases(
    "learner_class", always=BootstrapOnTermination, if_truncated=BootstrapOnTruncatedTermination
)


@parametrize_terminal_bootstrap
def test_check_warns_on_every_call(learner_class):
    with warnings.catch_warnings(record=True, action="default") as caught:
        for method in METHODS:
            assert check(learner_class(method), method)
    assert len(caught) == 3


@parametrize_terminal_bootstrap
def test_check_respects_warning_filter(learner_class):
    with warnings.catch_warnings(record=True, action="ignore") as caught:
        assert check(learner_class("sarsa"), "sarsa")
    assert caught == []


@skip_under_mutmut
def test_check_warning_points_to_caller():
    with pytest.warns(UserWarning) as caught:
        check(BootstrapOnTermination("sarsa"), "sarsa")
    assert caught[0].filename == __file__


@parametrize_terminal_bootstrap
def test_check_warning_has_no_exception_context(learner_class):
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning) as caught:
        check(learner_class("sarsa"), "sarsa")
    assert "terminated" in str(caught.value)
    assert caught.value.__context__ is None


# ---- Failures ----


@parametrize_cases(
    "method, pattern",
    q_learning=("q-learning", r"next row \[[^]]*\]\n"),
    sarsa=("sarsa", "action taken next"),
    expected_sarsa=("expected-sarsa", "weights"),
)
def test_check_rejects_other_methods(method, pattern):
    for other_method in set(METHODS) - {method}:
        with pytest.raises(AssertionError, match=pattern):
            check(wrap_train(other_method), method)


def expand_methods(faults):
    return {
        f"{name}, in {method}": (method, fault)
        for name, fault in faults.items()
        for method in fault.methods
    }


COMMON_FAULT_CASES = expand_methods(UPDATE_FAULTS | LOOP_FAULTS)


def get_failure_message(learn, method):
    with pytest.raises(AssertionError) as caught:
        check(learn, method)
    return str(caught.value)


@parametrize_cases("method, fault", **COMMON_FAULT_CASES)
def test_check_reports_cause_of_fault(method, fault):
    message = get_failure_message(fault.learner_class(method), method)
    assert re.search(fault.cause, message)
    assert ("does not bootstrap" in message) == (fault.cause == "does not bootstrap")
    assert len(message.splitlines()) <= 24


@parametrize_cases("method, fault", **expand_methods(RARE_FAULTS))
def test_check_detects_rare_fault(method, fault):
    for seed in range(2):
        learn = fault.learner_class(method, seed)
        assert "should write" in get_failure_message(learn, method)


def make_call_seeded_learner(method, seed):
    return lambda *arguments: RandomActionAtZeroSum(method, seed)(*arguments)


@parametrize_cases(
    "make_learner", seeded_once=RandomActionAtZeroSum, seeded_in_each_call=make_call_seeded_learner
)
def test_check_rejects_random_action_at_zero_sum(make_learner):
    for seed, method in enumerate(METHODS * 5):
        assert "is not greedy" in get_failure_message(make_learner(method, seed), method)


Call = namedtuple("Call", "alpha gamma epsilon log")
LoggedStep = namedtuple("LoggedStep", [*Transition._fields, "target", "table"])


def make_logging_learner(learner_class, method, seed, calls):
    """Return a learner that appends each call to calls, with its table after every step."""

    class LoggingLearner(learner_class):
        def __call__(self, env, episodes, alpha, gamma, epsilon):
            calls.append(Call(alpha, gamma, epsilon, log=[]))
            return super().__call__(env, episodes, alpha, gamma, epsilon)

        def update_value(self, step, target):
            super().update_value(step, target)
            table = [list(self.q.get(state, [0] * 4)) for state in range(3)]
            calls[-1].log.append(LoggedStep(*step, target, table))

    return LoggingLearner(method, seed)


def find_wrong_steps(call, method):
    """Return the numbers, from 1, of the steps after which the learner's table was wrong."""
    q = make_table(3, 4)
    wrong_steps = []
    for number, step in enumerate(call.log, start=1):
        next_row = None if step.terminated else q[step.next_state]
        # Truncation hides Sarsa's last choice, so there any action may be correct.
        next_actions = [call.log[number].action] if number < len(call.log) else range(4)
        targets = [
            compute_target(method, step.reward, next_row, action, call.gamma, call.epsilon)
            for action in next_actions
        ]
        _, target = min((abs(target - step.target), target) for target in targets)
        update(q, step.state, step.action, target, alpha=call.alpha)
        if any(abs(step.table[s][a] - q[s][a]) >= 1e-3 for s, a in product(range(3), range(4))):
            wrong_steps.append(number)
    return wrong_steps


Failure = namedtuple("Failure", "message log first_wrong_step")


@pytest.fixture(scope="module")
def failures():
    """For each common fault that corrupts the table: check's message, and the learner's own log."""
    results = []
    for method, fault in COMMON_FAULT_CASES.values():
        for seed in range(3):
            calls = []
            learn = make_logging_learner(fault.learner_class, method, seed, calls)
            message = get_failure_message(learn, method)
            if not message.startswith("q["):  # the fault is in action selection, not in the table
                break
            for call in reversed(calls):  # the message is about the last call with a wrong table
                wrong_steps = find_wrong_steps(call, method)
                if len(call.log) in wrong_steps:
                    results.append(Failure(message, call.log, wrong_steps[0]))
                    break
    assert len(results) > 150
    return results


def parse_expected_updates(message):
    """Return what the message says that each step should read and write, by step number."""
    matches = re.findall(r"step (\d+):.*\n +should read (.*)\n +should write (.*)", message)
    return {int(number): (source, arithmetic) for number, source, arithmetic in matches}


def parse_numbers(text):
    return [float(number) for number in re.findall(r"-?\d[\d.e-]*", text)]


def test_check_usually_explains_first_wrong_step(failures):
    explained = [case.first_wrong_step in parse_expected_updates(case.message) for case in failures]
    assert fmean(explained) >= 0.95


def test_check_shrinks_failing_trials(failures):
    assert fmean(len(case.log) for case in failures) <= 3.5


def test_check_lists_actual_transitions(failures):
    for case in failures:
        lines = re.findall(r"(?m)^step .*", case.message)
        assert lines
        for line in lines:
            number, *fields = parse_numbers(line)
            step = case.log[int(number) - 1]
            assert fields == [step.state, step.action, step.reward, step.next_state]
            assert ("terminated" in line) == step.terminated
            assert ("truncated" in line) == step.truncated
            assert ("self-transition" in line) == (step.next_state == step.state)


def test_check_reports_actual_value(failures):
    cases = [case for case in failures if "no such entry" not in case.message]
    assert cases
    for case in cases:
        state, action, _, actual, *_ = parse_numbers(case.message)
        assert actual == pytest.approx(case.log[-1].table[int(state)][int(action)], abs=1e-4)


def test_check_reports_actual_next_row(failures):
    for message, log, number in failures:
        source, _ = parse_expected_updates(message).get(number, ("", ""))
        if "[" in source and number > 1:
            previous, step = log[number - 2 : number]
            assert parse_numbers(source)[:4] == pytest.approx(
                previous.table[step.next_state], abs=1e-3
            )


def test_check_reports_correct_arithmetic(failures):
    for case in failures:
        for _, arithmetic in parse_expected_updates(case.message).values():
            old, alpha, reward, gamma, next_value, subtracted, new = parse_numbers(arithmetic)
            assert subtracted == old
            assert new == pytest.approx(old + alpha * (reward + gamma * next_value - old), abs=1e-4)


@parametrize_cases(
    "convert_result",
    none=lambda q, returns: None,
    table_second=lambda q, returns: (returns, q),
    string_states=lambda q, returns: defaultdict(
        q.default_factory, {str(state): q[state] for state in q}
    ),
    letter_actions=lambda q, returns: {
        state: defaultdict(float, zip("URDL", q[state], strict=True)) for state in q
    },
    data_frame=lambda q, returns: import_pandas().DataFrame([q[state] for state in range(3)]),
    square_data_frame=lambda q, returns: import_pandas().DataFrame(
        [q[state] for state in range(4)]
    ),
)
def test_check_explains_unreadable_result(convert_result):
    learn = make_converting_learner(convert_result, "sarsa")
    first_line, second_line, *_ = get_failure_message(learn, "sarsa").splitlines()
    assert "no such entry" in first_line
    assert "first in a tuple" in second_line
    assert "q[state][action]" in second_line


class QuasiRandomLearner(FirstMaximizer):
    """It explores with actual_epsilon where check passes 0.6, using low-discrepancy samples."""

    def __init__(self, actual_epsilon):
        super().__init__("sarsa")
        self.actual_epsilon = actual_epsilon
        self.samples = count(0, sqrt(2))

    def choose_action(self, row):
        sample = next(self.samples) % 1
        if self.epsilon and sample < self.actual_epsilon:
            return int(sample / self.actual_epsilon * 4)
        return self.choose_greedy_action(row)


def test_check_tolerates_four_standard_deviations():
    assert check(QuasiRandomLearner(0.66), "sarsa")


@pytest.mark.parametrize("actual_epsilon", [0.45, 0.75])
def test_check_rejects_wrong_epsilon(actual_epsilon):
    assert "15%" in get_failure_message(QuasiRandomLearner(actual_epsilon), "sarsa")


@parametrize_cases(
    "error",
    missing_attribute=AttributeError("nA"),
    division_by_zero=ZeroDivisionError(),
    failed_assertion=AssertionError(),
    four_value_step=ValueError("too many values to unpack"),
)
def test_check_reports_learner_exception(error):
    def learn(env, episodes, alpha, gamma, epsilon):
        raise error

    with pytest.raises(AssertionError, match=r"(?s)truncated, info.*episodes=1") as caught:
        check(learn, "q-learning")
    assert caught.value.__cause__ is error
    assert repr(error) in str(caught.value)


def learn_with_episodes_last(env, alpha, gamma, epsilon, episodes):
    return Learner("sarsa")(env, episodes, alpha, gamma, epsilon)


def learn_with_gamma_first(env, episodes, gamma, alpha, epsilon):
    return Learner("sarsa")(env, episodes, alpha, gamma, epsilon)


@parametrize_cases(
    "learn", episodes_last=learn_with_episodes_last, gamma_first=learn_with_gamma_first
)
def test_check_reports_argument_order(learn):
    message = get_failure_message(learn, "sarsa")
    assert re.search(r"learn\(env, episodes=\d+, alpha=.*, gamma=.*, epsilon=.*\)", message)
