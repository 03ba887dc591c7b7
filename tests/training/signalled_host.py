"""Each host of `test_clusters` runs this. Host 0 trains the only seed; host 1 has no work."""

import os
import signal
import sys
import threading
import time
from pathlib import Path

import jax

import jaxrl
from jaxrl.cli.hosts import initialize_distributed_job


def terminate_after_checkpoint(output_directory):
    while not any(output_directory.glob("checkpoints/*/index.json")):
        time.sleep(0.05)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    initialize_distributed_job()
    for signalled_index in range(2):
        output_directory = Path(sys.argv[1]) / str(signalled_index)
        if jax.process_index() == signalled_index:
            threading.Thread(
                target=terminate_after_checkpoint, args=[output_directory], daemon=True
            ).start()
        options = {"steps": 10**10, "checkpoint_every": 10**6, "progress": False}
        try:
            jaxrl.train(jaxrl.make("forest"), jaxrl.QLearning(), out=output_directory, **options)
        except SystemExit as error:
            print(f"exit status {error.code}", file=sys.stderr, flush=True)
