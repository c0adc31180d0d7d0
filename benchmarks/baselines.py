"""Trains the baselines on recorded Breakout with the small network, three seeds each.

    python benchmarks/baselines.py [--base_dir runs/baselines]

Each run has one core. Run it again after a stop, and it goes on where it was.
"""

import argparse
import os
import queue
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from offline_replay.training.experiment import BASELINES
from offline_replay.training.results import FILE_NAME, read_results

COMMAND = [sys.executable, "-m", "offline_replay"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--base_dir", type=Path, default=Path("runs/baselines"))
    parser.add_argument("--configs", nargs="+", default=BASELINES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=100_000, help="to record")
    parser.add_argument("--updates", type=int, default=6000)
    parser.add_argument("--episodes", type=int, default=20, help="played after the last update")
    parser.add_argument("--workers", type=int, default=2)
    args = parser.parse_args()

    data = args.base_dir / "data/Breakout/1"
    if not data.exists():
        partial = data.with_name(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        flags = ["--game=Breakout", "--policy=scripted", f"--steps={args.steps}"]
        subprocess.run([*COMMAND, "record", partial, *flags], check=True)
        partial.rename(data)
    subprocess.run([*COMMAND, "pack", data], check=True)

    cores = sorted(os.sched_getaffinity(0))
    free_cores: queue.SimpleQueue[int] = queue.SimpleQueue()
    for worker in range(args.workers):
        free_cores.put(cores[worker % len(cores)])
    runs = {
        args.base_dir / config / str(seed): (config, seed)
        for seed in args.seeds
        for config in args.configs
    }

    def train(run: Path) -> None:
        config, seed = runs[run]
        if not ((run / FILE_NAME).exists() and read_results(run).finished):
            command = [
                *(*COMMAND, "train", f"--base_dir={run}", f"--replay_dir={data}"),
                *(f"--seed={seed}", f"--label={config}", "--gin_files", config, "demo"),
                "--gin_bindings=FixedReplayRunner.num_iterations=1",
                f"--gin_bindings=FixedReplayRunner.training_steps={4 * args.updates}",
                f"--gin_bindings=FixedReplayRunner.evaluation_episodes={args.episodes}",
                "--gin_bindings=FixedReplayRunner.show_progress=False",
            ]
            core = free_cores.get()
            try:
                os.sched_setaffinity(0, [core])  # of this thread, and so of its child
                subprocess.run(command, check=True)
            finally:
                free_cores.put(core)
        score = read_results(run).iterations[-1].mean_return
        print(f"{config}, seed {seed}: {score:.2f}", flush=True)

    with ThreadPoolExecutor(args.workers) as pool:
        list(pool.map(train, runs))
    subprocess.run([*COMMAND, "report", *runs], check=True)


if __name__ == "__main__":
    main()
