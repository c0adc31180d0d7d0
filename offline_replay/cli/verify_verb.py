"""offline-replay verify"""

import argparse

from offline_replay.cli.columns import counted
from offline_replay.cli.dataset_flags import add_dataset_flags, chosen_checkpoints
from offline_replay.system.text import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_dataset_flags(parser)
    add = parser.add_argument
    add("--workers", type=int, help="checkpoints at a time (default: one a core)")
    add("--scheduler", metavar="ADDRESS", help="verify on the workers of this Dask scheduler")


def run(args: argparse.Namespace) -> int:
    from offline_replay.inspection.verifying import all_problems, verify_checkpoint
    from offline_replay.system.cluster import refuse_both, run_anywhere

    refuse_both(args.workers, args.scheduler)
    found = chosen_checkpoints(args)
    verdicts = run_anywhere(verify_checkpoint, found, "Verifying", args.workers, args.scheduler)
    problems = all_problems(verdicts)
    for problem in problems:
        print(printable(str(problem)))
    checkpoints = counted(len(verdicts), "checkpoint")
    if problems:
        files = counted(len({problem.path for problem in problems}), "file")
        print(f"Found {counted(len(problems), 'problem')} in {files}, among {checkpoints}.")
    else:
        steps = sum(verdict.steps for verdict in verdicts)
        print(f"No problems in {checkpoints}, with {counted(steps, 'step')}.")
    return 1 if problems else 0
