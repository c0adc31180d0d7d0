"""offline-replay report"""

import argparse
import sys


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", nargs="+", metavar="RUN", help="a run's --base_dir, or any folder above runs")
    add("--json", action="store_true", help="print JSON in place of the table")
    add("--curves", default="curves.png", help="a .png, .svg or .pdf (default: %(default)s)")
    add("--no_curves", action="store_true", help="write no picture")
    add("--seed", type=int, default=0, help="of the bootstrap (default: %(default)s)")


def run(args: argparse.Namespace) -> None:
    from offline_replay.experiments.report import build_report
    from offline_replay.experiments.report_text import as_json, as_markdown

    report = build_report(args.runs, args.seed)
    print(as_json(report) if args.json else as_markdown(report), flush=True)
    if not args.no_curves:
        from offline_replay.experiments.report_curves import save_curves

        save_curves(report, args.curves)
        print(f"Wrote {args.curves}", file=sys.stderr)
