"""One correct learner, and a subclass for each fault that students make."""

import random
from collections import defaultdict, namedtuple
from itertools import count
from statistics import fmean

from test_tdref import METHODS

Transition = namedtuple(
    "Transition", "state action reward next_state next_action terminated truncated"
)


class Learner:
    """An instance is called as learn(env, episodes, alpha, gamma, epsilon)."""

    max_steps = 1000

    def __init__(self, method, seed=0):
        self.method = method
        self.rng = random.Random(seed)

    def __call__(self, env, episodes, alpha, gamma, epsilon):
        self.env, self.alpha, self.gamma, self.epsilon = env, alpha, gamma, epsilon
        self.q = self.make_table()
        returns = [self.run_episode(episode) for episode in self.get_episode_indices(episodes)]
        return self.q, returns

    def make_table(self):
        return defaultdict(lambda: [0.0] * 4)

    def get_episode_indices(self, episodes):
        return range(episodes)

    def run_episode(self, episode):
        state = self.reset_env(episode)
        action = self.choose_first_action(state, episode)
        episode_return = 0
        for _ in range(self.max_steps):
            next_state, reward, terminated, truncated, _ = self.env.step(action)
            next_action = self.choose_action(self.q[next_state])
            step = Transition(state, action, reward, next_state, next_action, terminated, truncated)
            self.update_value(step, self.compute_target(step))
            episode_return += reward
            state, action = next_state, self.choose_action_after_update(step)
            if self.is_done(step):
                break
        return episode_return

    def reset_env(self, episode):
        state, _ = self.env.reset()
        return state

    def is_done(self, step):
        return step.terminated or step.truncated

    def choose_first_action(self, state, episode):
        return self.choose_action(self.q[state])

    def choose_action_after_update(self, step):
        if self.method == "sarsa":  # only Sarsa must take the action in its target
            return step.next_action
        return self.choose_action(self.q[step.next_state])

    def choose_action(self, row):
        if self.should_explore():
            return self.choose_random_action()
        return self.choose_greedy_action(row)

    def should_explore(self):
        return self.rng.random() < self.epsilon

    def choose_random_action(self):
        return self.rng.randrange(4)

    def choose_greedy_action(self, row):
        return self.rng.choice([action for action, value in enumerate(row) if value == max(row)])

    def compute_target(self, step):
        if self.should_bootstrap(step):
            return step.reward + self.discount_value(self.compute_next_value(step))
        return step.reward

    def should_bootstrap(self, step):
        return not step.terminated

    def discount_value(self, value):
        return self.gamma * value

    def compute_next_value(self, step):
        next_row = self.q[step.next_state]
        if self.method == "q-learning":
            return self.compute_max(next_row)
        if self.method == "sarsa":
            return self.get_action_value(next_row, step.next_action)
        return self.compute_expected_value(next_row)

    def get_action_value(self, row, action):
        return row[action]

    def compute_max(self, row):
        return max(row)

    def compute_expected_value(self, row):
        return (1 - self.epsilon) * self.compute_max(row) + self.epsilon * self.compute_mean(row)

    def compute_mean(self, row):
        return fmean(row)

    def update_value(self, step, target):
        if self.should_update(step):
            row = self.q[step.state]
            row[step.action] = self.compute_new_value(row[step.action], target)

    def should_update(self, step):
        return True

    def compute_new_value(self, old, target):
        return old + self.alpha * (target - old)


# ---- Faults in the target ----


class GammaOmitted(Learner):
    def discount_value(self, value):
        return value


class AlphaAsGamma(Learner):
    def discount_value(self, value):
        return self.alpha * value


class NoBootstrapOnTruncation(Learner):
    def should_bootstrap(self, step):
        return not (step.terminated or step.truncated)


class BootstrapOnTermination(Learner):
    def should_bootstrap(self, step):
        return True


class BootstrapOnTruncatedTermination(Learner):
    def should_bootstrap(self, step):
        return step.truncated or not step.terminated


class BootstrapOnTerminationWithoutGamma(BootstrapOnTermination, GammaOmitted):
    pass


class ZeroTerminalTarget(Learner):
    def compute_target(self, step):
        return 0 if step.terminated else super().compute_target(step)


class RoundedTarget(Learner):
    def compute_target(self, step):
        return round(super().compute_target(step), 2)


class NextValueAtCurrentAction(Learner):
    def compute_next_value(self, step):
        return self.q[step.next_state][step.action]


class SarsaUsesMax(Learner):
    def get_action_value(self, row, action):
        return max(row)


class ClippedNextValue(Learner):
    def compute_next_value(self, step):
        return max(super().compute_next_value(step), -3)


class ArgmaxFromZero(Learner):
    def compute_max(self, row):
        return max(row) if max(row) > 0 else row[0]


class ArgmaxAsMax(Learner):
    def compute_max(self, row):
        return row.index(max(row))


class MaxFromMinusTen(Learner):
    def compute_max(self, row):
        return max(-10, *row)


class FullWeightForEachTie(Learner):
    def compute_expected_value(self, row):
        greedy_sum = max(row) * row.count(max(row))
        return (1 - self.epsilon) * greedy_sum + self.epsilon * fmean(row)


class MeanOfNonGreedyActions(Learner):
    def compute_mean(self, row):
        return fmean([value for value in row if value < max(row)] or row)


class MeanWithoutFirstGreedyAction(Learner):
    def compute_mean(self, row):
        return fmean(sorted(row)[:-1])


class SumAsMean(Learner):
    def compute_mean(self, row):
        return sum(row)


class UnweightedMean(Learner):
    def compute_expected_value(self, row):
        return fmean(row)


# ---- Faults in the update ----


class DiscountedOldValue(Learner):
    def compute_new_value(self, old, target):
        return old + self.alpha * (target - self.gamma * old)


class NegatedError(Learner):
    def compute_new_value(self, old, target):
        return old - self.alpha * (target - old)


class OldValueNotSubtracted(Learner):
    def compute_new_value(self, old, target):
        return old + self.alpha * target


class AlphaOmitted(Learner):
    def compute_new_value(self, old, target):
        return target


class NegatedTarget(Learner):
    def compute_new_value(self, old, target):
        return (1 - self.alpha) * old - self.alpha * target


class IntegerValues(Learner):
    def compute_new_value(self, old, target):
        return int(super().compute_new_value(old, target))


class NoLastUpdate(Learner):
    def should_update(self, step):
        return not self.is_done(step)


class NoUpdateOnTruncation(Learner):
    def should_update(self, step):
        return not step.truncated


class NoUpdateOnSelfTransition(Learner):
    def should_update(self, step):
        return step.next_state != step.state


class NoUpdateAtZeroReward(Learner):
    def should_update(self, step):
        return step.reward != 0


class NoTerminalUpdateAtZeroReward(Learner):
    def should_update(self, step):
        return not (step.terminated and step.reward == 0)


class EntryScaledBeforeTarget(Learner):
    def compute_target(self, step):
        self.q[step.state][step.action] *= 1 - self.alpha
        return super().compute_target(step)

    def compute_new_value(self, old, target):
        return old + self.alpha * target


class NextStateUpdated(Learner):
    def update_value(self, step, target):
        old = self.q[step.state][step.action]
        self.q[step.next_state][step.action] = self.compute_new_value(old, target)


class SlowAlphaDecay(Learner):
    def run_episode(self, episode):
        if episode % 100 == 99:
            self.alpha *= 0.9
        return super().run_episode(episode)


# ---- Faults in action selection ----


class ChoiceRepeated(Learner):
    def choose_action_after_update(self, step):
        return self.choose_action(self.q[step.next_state])


class GreedyChoiceRepeated(ChoiceRepeated):
    def should_explore(self):
        return False


class LastActionNeverExplored(Learner):
    def choose_random_action(self):
        return self.rng.randrange(3)


class FirstActionInNegativeRow(Learner):
    def choose_greedy_action(self, row):
        return super().choose_greedy_action(row) if max(row) >= 0 else 0


class RandomActionAtZeroSum(Learner):
    def choose_action(self, row):
        return self.choose_random_action() if sum(row) == 0 else super().choose_action(row)


class ActionKeptBetweenEpisodes(Learner):
    def choose_first_action(self, state, episode):
        return self.last_choice if episode else super().choose_first_action(state, episode)

    def choose_action(self, row):
        self.last_choice = super().choose_action(row)
        return self.last_choice


class MinimumEpsilon(Learner):
    def run_episode(self, episode):
        self.epsilon = max(self.epsilon, 0.05)
        return super().run_episode(episode)


class EpsilonDecay(Learner):
    def run_episode(self, episode):
        self.epsilon *= 0.999
        return super().run_episode(episode)


class DecisionDrawnOncePerEpisode(Learner):
    def run_episode(self, episode):
        self.is_exploring = super().should_explore()
        return super().run_episode(episode)

    def should_explore(self):
        return self.is_exploring


class ActionDrawnOncePerEpisode(Learner):
    def run_episode(self, episode):
        self.random_action = super().choose_random_action()
        return super().run_episode(episode)

    def choose_random_action(self):
        return self.random_action


class ActionOutOfRange(Learner):
    def choose_action(self, row):
        return 4


# ---- Faults in the table and the loop ----


class TableOfOnes(Learner):
    def make_table(self):
        return defaultdict(lambda: [1.0] * 4)


class RowsInInsertionOrder(Learner):
    def __call__(self, *arguments):
        q, _ = super().__call__(*arguments)
        return list(q.values())


class UnboundedEpisodes(Learner):
    def get_episode_indices(self, episodes):
        return count()


class ExtraEpisode(Learner):
    def get_episode_indices(self, episodes):
        return range(episodes + 1)


class MissingEpisode(Learner):
    def get_episode_indices(self, episodes):
        return range(episodes - 1)


class OneStepPerEpisode(Learner):
    max_steps = 1


# ---- What check should report ----

# A faulty class, a pattern that check's message must match, and the methods that the fault affects.
Fault = namedtuple("Fault", "learner_class cause methods", defaults=["expected .*, got", METHODS])
MAX_METHODS = ["q-learning", "expected-sarsa"]

UPDATE_FAULTS = {  # named as in the worked examples, under "I got a different number"
    "gamma omitted": Fault(GammaOmitted),
    "gamma multiplies the old value too": Fault(DiscountedOldValue),
    "terminal target of 0": Fault(ZeroTerminalTarget),
    "TD error's sign flipped": Fault(NegatedError),
    "old value not subtracted": Fault(OldValueNotSubtracted),
    "alpha omitted": Fault(AlphaOmitted),
    "(1 - alpha) * old - alpha * target": Fault(NegatedTarget),
    "last update skipped": Fault(NoLastUpdate),
    "no bootstrapping on truncation": Fault(NoBootstrapOnTruncation, "does not bootstrap"),
    "bootstrapping on termination": Fault(BootstrapOnTermination, methods=[]),  # only a warning
    "next row read at the current action": Fault(NextValueAtCurrentAction),
    "argmax starts from value 0, so returns action 0": Fault(ArgmaxFromZero, methods=MAX_METHODS),
    "argmax used in place of max": Fault(ArgmaxAsMax, methods=MAX_METHODS),
    "Sarsa uses the max": Fault(SarsaUsesMax, methods=["sarsa"]),
    "each tied action gets the whole 1 - epsilon": Fault(
        FullWeightForEachTie, methods=["expected-sarsa"]
    ),
    "epsilon divided among only the non-greedy actions": Fault(
        MeanOfNonGreedyActions, methods=["expected-sarsa"]
    ),
    "epsilon divided among all but the first greedy action": Fault(
        MeanWithoutFirstGreedyAction, methods=["expected-sarsa"]
    ),
    "epsilon not divided by the number of actions": Fault(SumAsMean, methods=["expected-sarsa"]),
    "unweighted mean of the next row": Fault(UnweightedMean, methods=["expected-sarsa"]),
}
LOOP_FAULTS = {
    "alpha used as gamma": Fault(AlphaAsGamma),
    "integer table": Fault(IntegerValues),
    "rounded target": Fault(RoundedTarget),
    "clipped next value": Fault(ClippedNextValue),
    "no update on truncation": Fault(NoUpdateOnTruncation, "truncated"),
    "no terminal branch and no gamma": Fault(BootstrapOnTerminationWithoutGamma, "next row"),
    "entry scaled before the target": Fault(EntryScaledBeforeTarget, "self-transition"),
    "no update on a self-transition": Fault(NoUpdateOnSelfTransition, "self-transition"),
    "no update at reward 0": Fault(NoUpdateAtZeroReward, "reward 0"),
    "no terminal update at reward 0": Fault(NoTerminalUpdateAtZeroReward, "reward 0, next state 2"),
    "next state updated": Fault(NextStateUpdated, "No step"),
    "table initialized to 1": Fault(TableOfOnes, "starts at 0"),
    "choice repeated": Fault(ChoiceRepeated, "taken next", ["sarsa"]),
    "greedy choice repeated": Fault(GreedyChoiceRepeated, "taken next", ["sarsa"]),
    "rows in insertion order": Fault(RowsInInsertionOrder),
    "last action never explored": Fault(LastActionNeverExplored, ", 0%"),
    "action 0 in a negative row": Fault(FirstActionInNegativeRow, r"not greedy.*\[-"),
    "action kept between episodes": Fault(
        ActionKeptBetweenEpisodes, r"^step \d+ is not greedy.*state \d"
    ),
    # Epsilon is in Expected Sarsa's target, so there a changed epsilon gives a wrong table.
    "minimum epsilon": Fault(
        MinimumEpsilon, r"not greedy.*At epsilon 0,|(?s:^q\[.*epsilon=0\.0\))"
    ),
    "epsilon decay": Fault(EpsilonDecay, r"^at epsilon 0\.6,|(?s:^q\[.*epsilon=0\.6\))"),
    "exploration decided once per episode": Fault(DecisionDrawnOncePerEpisode, "every step"),
    "random action drawn once per episode": Fault(ActionDrawnOncePerEpisode, "every step"),
    "unbounded episodes": Fault(UnboundedEpisodes, "^.*exactly 1 episode"),
    "extra episode": Fault(ExtraEpisode, "^.*exactly 1 episode"),
    "missing episode": Fault(MissingEpisode, "stopped after 0"),
    "one step per episode": Fault(OneStepPerEpisode, "stopped after 1"),
    "action out of range": Fault(ActionOutOfRange, "^action must be"),
}
RARE_FAULTS = {  # visible only after thousands of steps
    "max starts from -10": Fault(MaxFromMinusTen, methods=MAX_METHODS),
    "slow alpha decay": Fault(SlowAlphaDecay),
}
