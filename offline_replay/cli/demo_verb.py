"""offline-replay demo"""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--base_dir", help="where everything is written (default: runs/demo-SEED)")
    add("--seed", type=int, default=0, help="of the recording and of the training")
    add("--steps", type=int, default=100_000, help="steps to record (default: %(default)s)")
    add("--episodes", type=int, default=50, help="for each final score (default: %(default)s)")
    add("--gin_bindings", action="extend", nargs="+", default=[], help="for both agents")


def run(args: argparse.Namespace) -> None:
    from offline_replay.experiments.demo import run_demo

    base_dir = Path(args.base_dir or f"runs/demo-{args.seed}").expanduser()
    run_demo(base_dir, args.seed, args.steps, args.episodes, args.gin_bindings)
