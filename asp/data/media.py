"""Recognizes and decodes images and sounds."""

from __future__ import annotations

import io
from pathlib import Path
from typing import Any

import numpy as np

from asp._optional import require

TEXT, IMAGE, SOUND = "text", "image", "sound"  # The kinds of sample.
_IMAGES = ".jpg .jpeg .jfif .png .bmp .gif .webp .avif .tif .tiff .ppm .pgm"
_SOUNDS = ".wav .flac .mp3 .ogg .opus .aiff .aif"
KIND_BY_SUFFIX = dict.fromkeys(_IMAGES.split(), IMAGE) | dict.fromkeys(_SOUNDS.split(), SOUND)
# The first bytes of FLAC, Ogg, AIFF and MP3 files. A WAV file has "WAVE" at bytes 8 to 11.
_SOUND_SIGNATURES = (b"fLaC", b"OggS", b"FORM", b"ID3", b"\xff\xfb", b"\xff\xf3", b"\xff\xf2")
# Sounds are cut to this length. Whisper reads no more, and other models' memory use grows with the
# square of the length.
_MAX_SECONDS = 30
# Images are cropped to this ratio. An image processor scales the short side to a fixed size, which
# would make a very thin image huge.
_MAX_ASPECT_RATIO = 50
_MAX_PIXELS = 50_000_000
Media = Path | io.BytesIO  # An image or sound file, on disk or in memory.


def as_media(value: object) -> Media | None:
    """Return the value as a media file, or None if it is not one.

    The datasets library stores such a file as {"bytes": ..., "path": ...}.
    """
    if isinstance(value, dict) and value.keys() == {"bytes", "path"}:
        return io.BytesIO(value["bytes"]) if value["bytes"] else Path(value["path"])
    return value if isinstance(value, Media) else None


def kind_of(sample: object) -> str:
    """Return IMAGE or SOUND for a media file, and TEXT for anything else."""
    if isinstance(file := as_media(sample), io.BytesIO):
        start = file.getvalue()[:12]
        return SOUND if start.startswith(_SOUND_SIGNATURES) or start.endswith(b"WAVE") else IMAGE
    return KIND_BY_SUFFIX.get(file.suffix.lower(), IMAGE) if file else TEXT


def open_image(file: Media, channels: int = 3) -> Any:
    """Return a PIL image as a viewer shows it: upright, opaque, and in 8-bit RGB or 8-bit grey."""
    # If Pillow is missing, this raises an error that says to install asp's optional extra "data".
    require("PIL", "reading images", extra="data")
    from PIL import Image, ImageOps, ImageStat

    try:
        with Image.open(file) as stored:
            stored.draft(None, (2048, 2048))  # This decodes a huge JPEG at a reduced size.
            if stored.width * stored.height > _MAX_PIXELS:
                raise ValueError(f"{name_of(file)} has over {_MAX_PIXELS:,} pixels. Shrink it.")
            image = ImageOps.exif_transpose(stored)
    except (OSError, SyntaxError, Image.DecompressionBombError) as error:
        raise ValueError(f"{name_of(file)} is not a valid image ({error}). Remove it.") from error
    width, height = (min(side, _MAX_ASPECT_RATIO * min(image.size)) for side in image.size)
    left, top = (image.width - width) // 2, (image.height - height) // 2
    image = image.crop((left, top, left + width, top + height))
    if image.mode.startswith(("I", "F")):
        # Pillow would clip these 16-bit, 32-bit and float images at 255. Scale them instead, by the
        # smallest usual range that holds their values: 0 to 1, or 8, 12 or 16 bits.
        pixels = np.nan_to_num(np.array(image, np.float32), posinf=0, neginf=0)
        pixels -= min(0, pixels.min())
        peak = pixels.max()
        white = next((level for level in (1, 255, 4095, 65535) if peak <= level), peak)
        image = Image.fromarray((pixels * (255 / white)).round().astype(np.uint8))
    if image.has_transparency_data:
        image = image.convert("RGBA")
        # Measure the brightness of the visible pixels. The background is normally white, but light
        # content would vanish on white, so it gets black.
        visible = ImageStat.Stat(image.convert("L"), image.getchannel("A"))
        is_light = visible.sum[0] > 224 * visible.count[0]  # A mean above 224 of 255.
        background = Image.new("RGBA", image.size, "black" if is_light else "white")
        image = Image.alpha_composite(background, image)
    return image.convert("RGB").convert("L" if channels == 1 else "RGB")


def open_sound(file: Media, rate: int) -> np.ndarray:
    """Return at most the first 30 seconds, in one channel and at `rate` samples a second."""
    soundfile = require("soundfile", "reading sounds", extra="data")
    soxr = require("soxr", "reading sounds", extra="data")
    try:
        with soundfile.SoundFile(file) as sound:
            samples = sound.read(_MAX_SECONDS * sound.samplerate, "float32", always_2d=True)
            if not len(samples):
                raise soundfile.SoundFileError("it is empty")
            return soxr.resample(samples.mean(axis=1), sound.samplerate, rate)
    except soundfile.SoundFileError as error:
        raise ValueError(f"{name_of(file)} is not a valid sound ({error}). Remove it.") from error


def name_of(file: Media) -> str:
    """Name the file in a message: by its path, or by its size if it is in memory."""
    return str(file) if isinstance(file, Path) else f"a file of {len(file.getvalue()):,} bytes"
