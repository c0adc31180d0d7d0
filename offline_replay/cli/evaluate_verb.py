"""offline-replay evaluate"""

import argparse
import json
import statistics
from pathlib import Path

from offline_replay.cli.calling import call_with


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    where = parser.add_mutually_exclusive_group(required=True)
    where.add_argument("run", nargs="?", help="a run's base_dir, or one of its checkpoints")
    where.add_argument("--base_dir", help="the same, as a flag")
    add("--iteration", type=int, help="default: the last")
    add("--episodes", type=int, default=10, help="default: %(default)s")
    add("--epsilon", type=float, help="share of random actions (default: the run's epsilon_eval)")
    add("--seed", type=int, default=0)
    add("--max_steps_per_episode", type=int, help="default: the run's")
    add("--video", help="write the first episode to this .mp4 or .gif file")
    add("--game", help="default: the run's")
    add("--rom", help="a ROM file to play in place of ALE's")
    add("--json", action="store_true", help="print the scores as JSON")


def run(args: argparse.Namespace) -> None:
    from offline_replay.system.video import check_video_path
    from offline_replay.training.evaluation import evaluate, load_trained

    video = None if args.video is None else check_video_path(args.video)
    trained = call_with(load_trained, args, path=Path(args.run or args.base_dir))
    scores = evaluate(trained, args.episodes, args.seed, args.max_steps_per_episode, video)
    game, iteration = trained.task.name, trained.checkpoint.iteration
    mean = statistics.fmean(scores)
    if args.json:
        print(json.dumps({"game": game, "iteration": iteration, "mean": mean, "scores": scores}))
        return
    print(f"{game}, iteration {iteration}: mean score {mean:.2f} in {len(scores)} episodes")
    print("Scores:", *(f"{score:g}" for score in scores))
