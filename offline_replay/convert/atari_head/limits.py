"""The most that an archive may claim. Each is far above any real trial."""

from offline_replay.errors import DatasetError

FRAMES = 1_000_000
LABEL_BYTES = 1 << 30
LINE_CHARACTERS = 16 << 20
IMAGE_BYTES = 1 << 20
IMAGE_SIDE = 1_000
TRIAL_BYTES = 4 << 30

GET_AGAIN = "Download the archive again, or skip this trial with skip_bad"


def require_within(path: object, what: str, claimed: int, limit: int) -> None:
    if not 0 <= claimed <= limit:
        raise DatasetError(path, f"{what} is {claimed:,}, and the limit is {limit:,}", GET_AGAIN)
