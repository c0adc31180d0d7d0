"""offline-replay import SOURCE_KIND SOURCE OUT_DIR"""

import argparse

from offline_replay.cli.calling import call_with


def add_arguments(parser: argparse.ArgumentParser) -> None:
    kinds = parser.add_subparsers(dest="kind", required=True)

    def add_kind(name: str, summary: str, source: str, source_help: str) -> argparse.ArgumentParser:
        # Flags that are not given keep the defaults of the Python functions.
        kind = kinds.add_parser(
            name,
            aliases=[name.replace("-", "_")] if "-" in name else [],
            help=summary,
            description=summary,
            argument_default=argparse.SUPPRESS,
        )
        kind.add_argument("source", metavar=source, help=source_help)
        kind.add_argument("out_dir", metavar="OUT_DIR", help="the logs go in OUT_DIR/replay_logs")
        kind.add_argument("--game", help="the Atari game, where the source does not tell")
        kind.add_argument("--stack_size", type=int, help="the stack that episodes are padded for")
        return kind

    head = add_kind(
        "atari-head", "human play", "ARCHIVE", "a zip, its unpacked folder, or a game to download"
    )
    head.add_argument("--trials", choices=("regular", "highscore", "all"), help="default: regular")
    head.add_argument("--frame_skip", type=int, help="emulator frames a step (default: 4)")
    head.add_argument(
        "--all_phases", action="store_true", help="keep each phase of the skip as its own episode"
    )
    head.add_argument(
        "--bridge_gaps",
        action="store_true",
        help="step over a frame with no action or image, and do not cut the episode there",
    )
    head.add_argument(
        "--unclipped_rewards",
        dest="reward_processor",
        action="store_const",
        const=float,
        help="keep the game's own points",
    )
    head.add_argument("--workers", type=int, help="trials at a time (default: one for each core)")
    head.add_argument("--skip_bad", action="store_true", help="name bad trials and go on")
    head.add_argument("--url", help="download GAME.zip from this folder, not from Zenodo")

    rlds = add_kind("rlds", "an RLDS dataset", "FOLDER", "a local TensorFlow Datasets folder")
    rlds.add_argument("--splits", type=lambda text: text.split(","), help="A,B (default: all)")
    rlds.add_argument(
        "--last_step",
        choices=("auto", "drop", "keep"),
        help="auto drops an episode's last step unless episode_return counts its reward",
    )
    minari = add_kind("minari", "a Minari dataset", "DATASET", "its folder, or its local id")
    for kind in (rlds, minari):
        kind.add_argument("--observation_key", help="the part of a nested observation to train on")
        kind.add_argument("--action_key", help="the part of a nested action to train on")
        kind.add_argument("--rows_per_suffix", type=int, help="default: 1000000")


def run(args: argparse.Namespace) -> None:
    import offline_replay

    print(call_with(getattr(offline_replay, f"import_{args.kind.replace('-', '_')}"), args))
