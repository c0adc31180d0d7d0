"""Builds archives in Atari-HEAD's layout. By default every pixel of frame N has the value N."""

import bz2
import io
import random
import tarfile
import zipfile

import numpy as np
from PIL import Image

HEADER = "frame_id,episode_id,score,duration(ms),unclipped_reward,action,gaze_positions"
STEM = "7_AB_100_Jan-01-00-00-00"


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG", compress_level=1)
    return file.getvalue()


def numbered_images(count, without=()):
    numbers = (number for number in range(1, count + 1) if number not in without)
    return {number: png(np.full((8, 6, 3), number, np.uint8)) for number in numbers}


def labels(actions, rewards=None, episode_ids=None, first_score=0):
    """None stands for null."""
    rewards = [0] * len(actions) if rewards is None else rewards
    episode_ids = [0] * len(actions) if episode_ids is None else episode_ids
    lines, score = [HEADER], first_score
    for number, row in enumerate(zip(episode_ids, rewards, actions, strict=True), 1):
        episode_id, reward, action = ("null" if value is None else value for value in row)
        score += row[1] or 0
        gaze = ",".join(["80.5,101.25"] * (number % 3)) or "null"
        lines.append(f"AB_100_{number},{episode_id},{score},50,{reward},{action},{gaze}")
    return "\n".join(lines) + "\n"


def tar(members):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        for name, data in members:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))
    return file.getvalue()


def trial(text, images, stem=STEM, folder="breakout"):
    """A trial's two files by name, with the images out of order."""
    members = [(f"{stem}/AB_100_{number}.png", data) for number, data in images.items()]
    random.Random(0).shuffle(members)
    return {
        f"{folder}/{stem}.txt": text.encode(),
        f"{folder}/{stem}.tar.bz2": bz2.compress(tar(members), 1),
    }


def write_zip(path, files, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return path


def frame_numbers(frame, previous):
    """A frame processor that shows which two frames it was given."""
    return np.array([previous[0, 0, 0], frame[0, 0, 0]])
