"""Tells apart the experiments that share a label, so that no row of a report pools two."""

import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from offline_replay.experiments.found_runs import Data, Run
from offline_replay.runs.identity import differences, in_effect, value_of

_Item = TypeVar("_Item")
_Named = tuple[list[Run], list[str]]  # the runs under their new names, and notes on those
# Ways to name some runs' data, from the most readable. Only the last always tells two apart.
_DATA_NAMES: tuple[Callable[[Sequence[Data]], str], ...] = (
    lambda data: f"run {'+'.join(data[0].runs)}" if len(data) == 1 else "a run for each seed",
    lambda data: f"suffixes {' and '.join(data[0].suffixes)}",
    lambda data: f"data of {'+'.join(data[0].games)}",
    lambda data: f"{data[0].steps:,} steps",
    lambda data: f"data {data[0].fingerprint}",
)
# The logged runs of one game are about as long as each other. Shares of them are not.
_SIZE_RATIO = 1.5


def tell_apart(runs: Sequence[Run]) -> _Named:
    """Within a game, runs then have one `config` only if they are seeds of one experiment."""
    notes = []
    for split in (_by_settings, _by_data):
        parts = [split(same) for same in grouped(runs, lambda run: run.config)]
        runs = [run for named, _ in parts for run in named]
        notes += [note for _, more in parts for note in more]
    return list(runs), notes


def differing_settings(runs: Iterable[Run]) -> list[str]:
    known = [run.settings for run in runs if run.settings]
    return sorted({name for other in known[1:] for name in differences(known[0], other)})


def grouped(items: Iterable[_Item], key: Callable[[_Item], Hashable]) -> list[list[_Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def _by_game(runs: Iterable[Run]) -> list[list[Run]]:
    return grouped(runs, lambda run: run.results.game)


def _renamed(run: Run, text: str) -> Run:
    return replace(run, config=f"{run.config} ({text})")


def _by_settings(runs: list[Run]) -> _Named:
    label, runs = runs[0].config, _without_own_seeds(runs)
    names = sorted({name for same in _by_game(runs) for name in differing_settings(same)})
    notes = []
    if tuned := [name for name in differing_settings(runs) if name not in names]:
        notes.append(f"{label} has another {', '.join(tuned)} in some games than in others.")
    if not names:
        return runs, notes

    def text(run: Run, shown: list[str]) -> str:
        values = (f"{name}={spelt[name][run.settings.get(name)]}" for name in shown)
        return ", ".join(values) if run.settings else "unknown settings"

    def count(shown: list[str]) -> int:
        return len({text(run, shown) for run in runs if run.settings})

    spelt = {name: _spellings(name, runs) for name in names}
    shown: list[str] = []  # as few as tell them all apart
    for name in names:
        shown += [name] * (count([*shown, name]) > count(shown))
    notes.append(f"{label}: its runs differ in {', '.join(names)}, and are shown apart.")
    return [_renamed(run, text(run, shown)) for run in runs], notes


def _spellings(name: str, runs: list[Run]) -> dict[str | None, str]:
    """One spelling for the values of a setting that count as the same, such as 4 and 4.0."""
    texts = sorted({run.settings[name] for run in runs if name in run.settings})
    values = {text: value_of(in_effect({name: text}), name) for text in texts}
    first = {value: text for text, value in reversed(values.items())}
    unset = first.get(value_of({}, name), "unset")
    return {None: unset, **{text: first[value] for text, value in values.items()}}


def _goes_with_seed(name: str, runs: list[Run]) -> bool:
    """Whether the values differ only in one number, which is each run's seed."""
    pieces = [re.split(r"(\d+)", run.settings.get(name, "")) for run in runs]
    seeds = tuple(str(run.results.seed) for run in runs)
    if len(set(map(len, pieces))) > 1:
        return False
    return all(len(set(place)) == 1 or place == seeds for place in zip(*pieces, strict=True))


def _without_own_seeds(runs: list[Run]) -> list[Run]:
    """Each seed may draw its own episodes, or start from a run whose path has its number."""
    for name in differing_settings(runs):
        if name.endswith((".seed", ".init_checkpoint_dir")) and _goes_with_seed(name, runs):
            runs = [replace(run, settings=run.settings | {name: "None"}) for run in runs]
    return runs


def _by_data(runs: list[Run]) -> _Named:
    runs = _with_newest_fingerprints(runs)
    games = [_pools(same) for same in _by_game(runs)]
    if all(len(pools) <= 1 for pools in games):
        return runs, []
    describe = next(
        way for way in _DATA_NAMES if all(len({*map(way, pools)}) == len(pools) for pools in games)
    )
    names = {
        (same[0].results.game, data.fingerprint): describe(pool)
        for same, pools in zip(_by_game(runs), games, strict=True)
        for pool in pools
        for data in pool
    }
    named = [
        _renamed(run, names[run.results.game, run.data.fingerprint] if run.data else "unknown data")
        for run in runs
    ]
    return named, [f"{runs[0].config}: its runs had different data, and are shown apart."]


def _with_newest_fingerprints(runs: list[Run]) -> list[Run]:
    """An earlier release, or an earlier packed copy, gave the same data a coarser fingerprint."""
    known = {run.data.fingerprint: run.data for run in runs if run.data}
    newest = {}
    for old, data in known.items():
        newer = [d for new, d in known.items() if old in d.earlier or new.startswith(f"{old}-")]
        newest[old] = newer[0] if len(newer) == 1 else data
    return [replace(run, data=newest[run.data.fingerprint]) if run.data else run for run in runs]


def _pools(runs: list[Run]) -> list[list[Data]]:
    """Each dataset stands alone, but for those on which seed i was given logged run i."""
    alone, per_seed = [], defaultdict(list)
    for same in grouped(runs, lambda run: run.data and run.data.fingerprint):
        if (data := same[0].data) is None:
            continue
        if all(data.runs == (str(run.results.seed),) for run in same):
            # Some logged runs end earlier than others, so only their first suffixes need agree.
            first = re.split("[-,]", data.suffixes[0])[0]
            chosen = same[0].settings.get("FixedReplayRunner.suffixes")
            per_seed[data.games, first, chosen].append(data)
        else:
            alone.append([data])
    for alike in per_seed.values():
        sizes: list[list[Data]] = []
        for data in sorted(alike, key=lambda data: data.steps):
            if not sizes or data.steps > _SIZE_RATIO * sizes[-1][-1].steps:
                sizes.append([])
            sizes[-1].append(data)
        for pool in sizes:
            is_one_each = len({data.runs for data in pool}) == len(pool)
            alone += [pool] if is_one_each else [[data] for data in pool]
    return alone
