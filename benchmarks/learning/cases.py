"""Work that jaxrl and its peers do alike: the same networks, batches and numbers of updates.

Every network has two hidden layers of 64. PPO's use tanh, and the others' ReLU.
"""

from typing import NamedTuple


class Case(NamedTuple):
    agent: str
    env: str
    steps: int
    num_envs: int
    num_steps: int = 1
    num_epochs: int = 1
    num_minibatches: int = 1
    batch_size: int = 0

    @property
    def name(self):
        return f"{self.agent}-{self.num_envs}"

    @property
    def flops_per_step(self):
        """The matrix arithmetic that the algorithm needs for one environment step."""
        obs, actions = {"CartPole-v1": (4, 2), "Pendulum-v1": (3, 1)}[self.env]

        def forward(inputs, outputs):
            return 2 * 64 * (inputs + 64 + outputs)

        actor = forward(obs, actions)
        replayed = self.batch_size / self.num_envs
        if self.agent == "ppo":
            return (actor + forward(obs, 1)) * (1 + 3 * self.num_epochs)
        if self.agent == "pqn":
            return actor * (1 + 3 * self.num_epochs)
        if self.agent == "dqn":
            return actor * (1 + 5 * replayed)
        actor = forward(obs, 2 * actions)
        critic = forward(obs + actions, 1)
        return actor + replayed * (4 * actor + 12 * critic)


LEARNING_RATE = 1e-3
TAU = 0.01
BUFFER_SIZE = 131_072
LEARNING_STARTS = 2048
CASES = {
    case.name: case
    for case in (
        Case("ppo", "CartPole-v1", 2**18, 4, 128, 4, 4),
        Case("ppo", "CartPole-v1", 2**19, 2048, 16, 4, 8),
        Case("dqn", "CartPole-v1", 100_000, 10, batch_size=128),
        Case("dqn", "CartPole-v1", 2**20, 1024, batch_size=1024),
        Case("pqn", "CartPole-v1", 2**18, 8, 32, 4, 2),
        Case("pqn", "CartPole-v1", 2**19, 2048, 16, 4, 8),
        Case("sac", "Pendulum-v1", 2**14, 4, batch_size=128),
        Case("sac", "Pendulum-v1", 2**19, 1024, batch_size=1024),
    )
}

TARGETS = {"CartPole-v1": 475, "Acrobot-v1": -85, "Pendulum-v1": -170}
