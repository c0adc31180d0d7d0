"""Turns a trial's PNG images into the frames that Dopamine's agents see."""

import io
import struct

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from offline_replay.convert.atari_head import limits
from offline_replay.errors import DatasetError
from offline_replay.system.extras import import_opencv

Frame = NDArray[np.uint8]

_PNG_START = b"\x89PNG\r\n\x1a\n\x00\x00\x00\x0dIHDR"
_ALE_GREY = np.array([[0.2989, 0.5870, 0.1140]])


def dopamine_frame(frame: Frame, previous: Frame) -> Frame:
    """Dopamine's preprocessing: ALE's grey levels, the maximum of two frames, then 84 x 84."""
    cv2 = import_opencv()
    greys = (cv2.transform(f, _ALE_GREY) if f.ndim == 3 else f for f in (frame, previous))
    pooled = np.maximum(*greys)
    return np.asarray(cv2.resize(pooled, (84, 84), interpolation=cv2.INTER_AREA), np.uint8)


def image_size(png: bytes, path: object) -> tuple[int, int]:
    """The width and height that a PNG claims, checked before any pixel is decoded."""
    if len(png) < 24 or not png.startswith(_PNG_START):
        raise DatasetError(path, "it is not a PNG image", limits.GET_AGAIN)
    width, height = struct.unpack(">II", png[16:24])
    limits.require_within(path, "its longer side", max(width, height), limits.IMAGE_SIDE)
    return width, height


def decode(png: bytes, path: object) -> Frame:
    claimed = image_size(png, path)
    try:
        with Image.open(io.BytesIO(png), formats=["PNG"]) as image:
            if image.size != claimed:
                raise ValueError("it gives two sizes")
            return np.array(image if image.mode == "RGB" else image.convert("RGB"))
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise DatasetError(path, f"the image is damaged ({error})", limits.GET_AGAIN) from None
