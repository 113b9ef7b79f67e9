"""The baselines for solve: value iteration in plain Python and in NumPy, for gamma below 1.

Each stops when its error bound is TOLERANCE times the largest value, and returns the action values.
"""

import numpy as np

TOLERANCE = 1e-13  # about the relative difference at which solve distinguishes two values


def has_converged(max_change, max_value, gamma):
    return max_change * gamma / (1 - gamma) <= TOLERANCE * max_value


def split_outcomes(outcomes, gamma):
    """Return the expected reward, and each nonterminal next state with its discounted weight."""
    mean_reward = sum(probability * reward for probability, _, reward, _ in outcomes)
    weights = [
        (next_state, gamma * probability)
        for probability, next_state, _, terminated in outcomes
        if not terminated
    ]
    return mean_reward, weights


def solve_python(world, gamma, epsilon):
    """Update the values in place, and alternate the sweep's direction."""
    model = [
        [split_outcomes(outcomes, gamma) for outcomes in actions.values()]
        for actions in world.P.values()
    ]
    values = [0.0] * len(model)
    q = [None] * len(model)
    states = list(range(len(model)))
    while True:
        max_change = 0.0
        for state in states:
            row = q[state] = []
            for action_value, weights in model[state]:
                for next_state, weight in weights:
                    action_value += weight * values[next_state]
                row.append(action_value)
            value = max(row)
            if epsilon:
                value += epsilon * (sum(row) / len(row) - value)
            change = abs(value - values[state])
            if change > max_change:
                max_change = change
            values[state] = value
        if has_converged(max_change, max(map(abs, values)), gamma):
            return q
        states.reverse()


def solve_numpy(world, gamma, epsilon):
    """Update all states at once. Every action must have the same number of outcomes."""
    model = np.array([list(actions.values()) for actions in world.P.values()], dtype=float)
    # Indexed by outcome, action and state, because reducing the first axis is fastest.
    probabilities, next_states, rewards, terminated = np.ascontiguousarray(model.T)
    next_states = next_states.astype(int)
    mean_rewards = (probabilities * rewards).sum(axis=0)
    weights = gamma * probabilities * (1 - terminated)
    values = np.zeros(len(model))
    while True:
        q = mean_rewards + (weights * values[next_states]).sum(axis=0)
        new_values = q.max(axis=0)
        if epsilon:
            new_values += epsilon * (q.mean(axis=0) - new_values)
        if has_converged(np.abs(new_values - values).max(), np.abs(new_values).max(), gamma):
            return q.T
        values = new_values
