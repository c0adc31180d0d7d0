"""Times `--help` of the verbs that check a dataset, and `inspect` on a folder.

    python benchmarks/inspecting.py FOLDER [--repeats 5]

Each time is that of a whole new process, start-up included.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time

COMMAND = [sys.executable, "-m", "offline_replay"]
VERBS = ("inspect", "verify", "play", "pack", "cache")


def time_command(label: str, words: list[str], repeats: int) -> str:
    """Prints the times, and returns the command's output."""
    seconds = []
    for _ in range(repeats):
        started = time.perf_counter()
        done = subprocess.run([*COMMAND, *words], capture_output=True, text=True)
        seconds.append(time.perf_counter() - started)
        if done.returncode:
            sys.exit(f"{label} failed:\n{done.stderr}")
    figures = (seconds[0], statistics.median(seconds), max(seconds))
    print(f"{label:<22}" + "".join(f"{figure:9.2f}" for figure in figures), flush=True)
    return done.stdout


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", help="a run, a game or a root of games")
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()
    print(f"{'seconds':<22}{'first':>9}{'median':>9}{'slowest':>9}")
    time_command("--help", ["--help"], args.repeats)
    for verb in VERBS:
        time_command(f"{verb} --help", [verb, "--help"], args.repeats)
    time_command("inspect FOLDER", ["inspect", args.folder], args.repeats)
    output = time_command("inspect FOLDER --json", ["inspect", args.folder, "--json"], args.repeats)
    checkpoints = json.loads(output)["checkpoints"]
    rows = sum(checkpoint["rows"] for checkpoint in checkpoints)
    with_frames = sum(checkpoint["frame_bytes"] is not None for checkpoint in checkpoints)
    packed = sum(checkpoint["cache"] == "packed" for checkpoint in checkpoints)
    print(
        f"{len(checkpoints)} checkpoints, {rows:,} rows; {with_frames} with frames, {packed} packed"
    )


if __name__ == "__main__":
    main()
