import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage

import jaxrl


@pytest.mark.parametrize("size", [5, 11, 31])
@pytest.mark.slow
def test_every_maze_is_a_spanning_tree(size):
    env = jaxrl.make("random_maze", size=size, max_steps=1)
    images = np.asarray(jaxrl.rollout(env, None, jax.random.key(0), num_envs=100, num_steps=3).obs)
    images = images.reshape(-1, size, size, 3)
    room_count = (size // 2) ** 2
    for walls, agent, exit in np.moveaxis(images, -1, 1):
        assert ndimage.label(1 - walls)[1] == 1 and (1 - walls).sum() == 2 * room_count - 1
        assert agent.sum() == exit.sum() == 1 and (walls + agent + exit).max() == 1
    assert size == 5 or len(np.unique(images, axis=0)) == 300


def test_following_the_wall_finds_the_exit():
    env = jaxrl.make("random_maze")
    state = env.reset(jax.random.key(1))
    heading = 0
    step = jax.jit(env.step)
    for _ in range(400):
        next_state, reward, terminated = step(None, state, (heading + 1) % 4)
        heading += 1 if (next_state.agent != state.agent).any() else -1
        state = next_state
        if terminated:
            break
    assert terminated and reward == 1 and (state.agent == state.exit).all()


def test_tracking_the_ball_is_optimal_in_catch():
    def track_ball(image):
        return 1 + jnp.sign(image[:-1].sum(0).argmax() - image[-1].argmax())

    env = jaxrl.make("catch")
    assert jaxrl.evaluate(env, track_ball).mean == 1
    assert jaxrl.evaluate(env, lambda _: 1).mean == pytest.approx(-0.6, abs=0.05)
    transitions = jaxrl.rollout(env, None, jax.random.key(0), num_envs=8, num_steps=18)
    assert jaxrl.episode_statistics(transitions).mean_length == 9
