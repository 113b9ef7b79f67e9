"""The training loops that the benchmark times. Each returns its table and its step count.

As a script it trains all three methods on the cliff: python baselines.py NAME [Gymnasium]
The imports are lazy, so that each process loads only the libraries that it uses.
"""

import sys
from functools import cache
from random import Random
from types import SimpleNamespace

lazy import gymnasium
lazy import jax
lazy import jax.numpy as jnp
lazy import numpy as np
lazy import rlax
lazy from msdm.algorithms import tdlearning
lazy from msdm.core.distributions import DictDistribution
lazy from msdm.core.mdp import MarkovDecisionProcess

lazy import tdref

METHODS = ("q-learning", "sarsa", "expected-sarsa")
ALPHA = 0.5
EPSILON = 0.1
SCAN_STEPS = 12_000  # about as many as in 500 episodes on the cliff


class LookupEnvironment:
    """A minimal environment with no validation. An action's outcomes are equally likely."""

    def __init__(self, model, start):
        self.model = model
        self.start = start
        self.rng = Random(0)
        self.observation_space = SimpleNamespace(n=len(model))
        self.action_space = SimpleNamespace(n=len(model[0]))

    def reset(self, seed=None):
        self.state = self.start
        return self.state, {}

    def step(self, action):
        outcomes = self.model[self.state][action]
        index = int(self.rng.random() * len(outcomes)) if len(outcomes) > 1 else 0
        _, self.state, reward, terminated = outcomes[index]
        return self.state, reward, terminated, False, {}


def make_lookup_cliff():
    """Build the cliff without tdref, so that no baseline's process has to import it."""

    def make_outcome(state, dy, dx):
        y = min(max(state // 12 + dy, 0), 3)
        x = min(max(state % 12 + dx, 0), 11)
        next_state = 12 * y + x
        if 36 < next_state < 47:
            return 1.0, 36, -100.0, False
        return 1.0, next_state, -1.0, next_state == 47

    directions = (-1, 0), (0, 1), (1, 0), (0, -1)
    model = [[[make_outcome(state, dy, dx)] for dy, dx in directions] for state in range(48)]
    return LookupEnvironment(model, start=36)


def train_tdref(env, method, episodes, gamma, seed):
    run = tdref.train(
        env, method, episodes=episodes, alpha=ALPHA, gamma=gamma, epsilon=EPSILON, seed=seed
    )
    return run.q, sum(run.lengths)


def train_numpy(env, method, episodes, gamma, seed):
    """Run the usual tutorial loop, optimized. The first action wins a tie.

    It avoids np.argmax(row), row.max() and NumPy's generator, which are slow on a short row.
    """
    n_states = int(env.observation_space.n)
    n_actions = int(env.action_space.n)
    q = np.zeros((n_states, n_actions))
    weights = EPSILON / n_actions + (1 - EPSILON) * np.eye(n_actions)  # indexed by greedy action
    rng = Random(seed)
    step_count = 0

    def choose_action(state):
        return rng.randrange(n_actions) if rng.random() < EPSILON else q[state].argmax()

    env.reset(seed=seed)
    for _ in range(episodes):
        state, _ = env.reset()
        action = choose_action(state)
        while True:
            next_state, reward, terminated, truncated, _ = env.step(action)
            if method == "q-learning":
                next_value = q[next_state, q[next_state].argmax()]
            elif method == "sarsa":
                next_action = choose_action(next_state)
                next_value = q[next_state, next_action]
            else:
                next_row = q[next_state]
                next_value = weights[next_row.argmax()].dot(next_row)
            target = reward if terminated else reward + gamma * next_value
            old = q[state, action]
            q[state, action] = old + ALPHA * (target - old)
            step_count += 1
            if terminated or truncated:
                break
            state = next_state
            action = next_action if method == "sarsa" else choose_action(state)
    return q, step_count


def train_msdm(env, method, episodes, gamma, seed):
    learners = {
        "q-learning": tdlearning.QLearning,
        "sarsa": tdlearning.SARSA,
        "expected-sarsa": tdlearning.ExpectedSARSA,
    }

    class StepCounter(tdlearning.TDLearningEventListener):
        def __init__(self):
            self.step_count = 0

        def end_of_timestep(self, local_vars):
            self.step_count += 1

        def end_of_episode(self, local_vars):
            pass

        def results(self):
            return self.step_count

    agent = learners[method](episodes, ALPHA, EPSILON, seed=seed, event_listener_class=StepCounter)
    result = agent.train_on(build_msdm_model(env, gamma))
    return result.q_values, result.event_listener_results


@cache
def build_msdm_model(env, gamma):
    """Convert the model, and precompute every distribution."""

    def make_distribution(outcomes):
        states = ["terminal" if terminated else state for _, state, _, terminated in outcomes]
        if len(states) == 1:
            return DictDistribution.deterministic(states[0])
        return DictDistribution({state: states.count(state) / len(states) for state in states})

    def make_reward_table(outcomes):
        return {
            "terminal" if terminated else state: reward for _, state, reward, terminated in outcomes
        }

    start = DictDistribution.deterministic(env.start)
    actions = tuple(range(env.action_space.n))
    distributions = [[make_distribution(outcomes) for outcomes in row] for row in env.model]
    rewards = [[make_reward_table(outcomes) for outcomes in row] for row in env.model]

    class Model(MarkovDecisionProcess):
        discount_rate = gamma

        def initial_state_dist(self):
            return start

        def actions(self, state):
            return actions

        def next_state_dist(self, state, action):
            return distributions[state][action]

        def reward(self, state, action, next_state):
            return rewards[state][action][next_state]

        def is_absorbing(self, state):
            return state == "terminal"

    return Model()


def train_rlax(env, method, episodes, gamma, seed):
    """A scan has a fixed length, so this ignores episodes. Only the first call compiles."""
    q = build_rlax_scan(env, method, gamma)(jax.random.PRNGKey(seed))
    return q.block_until_ready(), SCAN_STEPS


@cache
def build_rlax_scan(env, method, gamma):
    model = np.array(env.model)
    next_states = jnp.array(model[..., 1], "int32")
    rewards = jnp.array(model[..., 2], "float32")
    terminations = jnp.array(model[..., 3], "bool")
    policy = rlax.epsilon_greedy(EPSILON)

    def choose_action(row, uniform_sample):  # policy.sample(key, row) would dominate the time
        return jnp.argmax(jnp.cumsum(policy.probs(row)) > uniform_sample)

    def take_step(carry, samples):
        q, state, action = carry
        uniform_sample, outcome_index = samples
        outcome = state, action, outcome_index
        terminated = terminations[outcome]
        next_row = q[next_states[outcome]]
        next_state = jnp.where(terminated, env.start, next_states[outcome])
        arguments = q[state], action, rewards[outcome], gamma * (1.0 - terminated), next_row
        if method == "q-learning":
            td_error = rlax.q_learning(*arguments)
        elif method == "sarsa":
            next_action = choose_action(q[next_state], uniform_sample)
            td_error = rlax.sarsa(*arguments, next_action)
        else:
            td_error = rlax.expected_sarsa(*arguments, policy.probs(next_row))
        q = q.at[state, action].add(ALPHA * td_error)
        if method != "sarsa":
            next_action = choose_action(q[next_state], uniform_sample)
        return (q, next_state, next_action), None

    @jax.jit
    def run_scan(key):
        agent_key, env_key = jax.random.split(key)
        uniform_samples = jax.random.uniform(agent_key, (SCAN_STEPS,))
        outcome_indices = jax.random.randint(env_key, (SCAN_STEPS,), 0, model.shape[2])
        carry = jnp.zeros(model.shape[:2]), env.start, 0
        (q, _, _), _ = jax.lax.scan(take_step, carry, (uniform_samples, outcome_indices))
        return q

    return run_scan


TRAINERS = {"tdref": train_tdref, "NumPy": train_numpy, "msdm": train_msdm, "rlax": train_rlax}

if __name__ == "__main__":
    cliff = gymnasium.make("CliffWalking-v1") if "Gymnasium" in sys.argv else make_lookup_cliff()
    for method in METHODS:
        TRAINERS[sys.argv[1]](cliff, method, episodes=500, gamma=1, seed=0)
