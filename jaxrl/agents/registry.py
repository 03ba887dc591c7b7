"""The built-in agents, by their names on the command line."""

import pkgutil
import re
from typing import TYPE_CHECKING

from jaxrl.runtime.validation import import_subclass, require_known

if TYPE_CHECKING:
    from jaxrl.agents.agent import Agent

# Each class is imported on first use.
AGENTS = {
    "q_learning": "tabular.q_learning:QLearning",
    "double_q_learning": "tabular.double_q_learning:DoubleQLearning",
    "sarsa": "tabular.sarsa:SARSA",
    "expected_sarsa": "tabular.expected_sarsa:ExpectedSARSA",
    "sarsa_lambda": "tabular.sarsa:SARSALambda",
    "monte_carlo_control": "tabular.monte_carlo:MonteCarloControl",
    "dyna_q": "tabular.dyna_q:DynaQ",
    "td": "tabular.td:TD",
    "monte_carlo_prediction": "tabular.monte_carlo:MonteCarloPrediction",
    "epsilon_greedy": "tabular.bandits:EpsilonGreedy",
    "ucb1": "tabular.bandits:UCB1",
    "thompson_sampling": "tabular.bandits:ThompsonSampling",
    "dqn": "deep.dqn:DQN",
    "pqn": "deep.pqn:PQN",
    "reinforce": "deep.reinforce:REINFORCE",
    "a2c": "deep.a2c:A2C",
    "ppo": "deep.ppo:PPO",
    "sac": "deep.sac:SAC",
}


def get_agent_class(name: str) -> "type[Agent]":
    """Import an agent class by name.

    Args:
        name: `module:Class`, or a key of `AGENTS`, ignoring letter case, dashes and underscores.

    Returns:
        The subclass of `Agent`.

    Raises:
        ValueError: If `name` is unknown or cannot be imported.
    """
    if ":" in name:
        from jaxrl.agents.agent import Agent

        return import_subclass(name, Agent)
    canonical_names = {key.replace("_", ""): key for key in AGENTS}
    name = canonical_names.get(re.sub("[-_]", "", name.lower()), name)
    require_known(name, AGENTS, "agent")
    agent_class: type[Agent] = pkgutil.resolve_name(f"jaxrl.agents.{AGENTS[name]}")
    return agent_class
