"""Each host of `test_devices` runs this script, and the primary host saves the results."""

import sys
from pathlib import Path

import jax
import numpy as np

import jaxrl
from jaxrl.cli.hosts import initialize_distributed_job
from jaxrl.training import request
from jaxrl.training.driver import Driver
from tests.oracles import Machine, random_model

AGENT = jaxrl.PPO(num_envs=128, num_steps=4, num_epochs=1, num_minibatches=2, hidden=(8,))


def train_ppo(seeds, **options):
    options |= {"steps": 1536, "eval_episodes": 2, "progress": False}
    return jaxrl.train(jaxrl.make("CartPole-v1"), AGENT, seeds=seeds, **options)


def solve_models(**options):
    dense = jaxrl.MDP.from_dense(*random_model(np.random.default_rng(0), 71, 3), discount=0.9)
    matrix_free = jaxrl.solve(Machine(), matrix_free=True, time_limit=99, **options)
    return {"dense": jaxrl.solve(dense, **options).values, "matrix_free": matrix_free.values}


if __name__ == "__main__":
    initialize_distributed_job()
    output_directory = Path(sys.argv[1])
    values = solve_models(shard=True)
    mesh_sizes = []
    save_checkpoint = Driver._save_checkpoint

    def record_mesh_size(driver, checkpointer):
        mesh_sizes.append(driver.layout.mesh.size)
        save_checkpoint(driver, checkpointer)

    Driver._save_checkpoint = record_mesh_size
    # The checkpoints remain, so that the test can resume them on one device.
    request._save_run = lambda run, directory: run.save(directory / "complete.npz")
    for seeds in (1, 5):
        train_ppo(seeds, out=output_directory / str(seeds), checkpoint_every=1024)
    if jax.process_index() == 0:
        np.savez(output_directory / "results.npz", mesh_sizes=np.unique(mesh_sizes), **values)
