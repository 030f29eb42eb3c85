"""Open images and sounds."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from asp._optional import require
from asp.cli.data.fields import Media
from asp.cli.data.records import SOUNDS

_LONGEST_SECONDS = 30  # all that Whisper hears; other models' memory grows with its square
_SOUND_MARKS = (b"fLaC", b"OggS", b"ID3", b"FORM", b"\xff\xfb", b"\xff\xf3", b"\xff\xf2")


def is_sound(file: Media) -> bool:
    if isinstance(file, Path):
        return file.suffix.lower() in SOUNDS
    start = file.getvalue()[:12]
    return start.startswith(_SOUND_MARKS) or start.endswith(b"WAVE")


def open_image(file: Media) -> Any:
    """In RGB, and upright."""
    images = require("PIL.Image", "reading images", extra="data")
    try:
        with images.open(file) as image:
            return (
                require("PIL.ImageOps", "reading images", extra="data")
                .exif_transpose(image)
                .convert("RGB")
            )
    except (OSError, SyntaxError, images.DecompressionBombError) as error:
        raise ValueError(f"{name_of(file)} is no readable image ({error}). Remove it.") from error


def open_sound(file: Media, rate: int) -> Any:
    """Its start, in one channel and at `rate` samples a second."""
    sounds, resampling = (
        require(name, "reading sounds", extra="data") for name in ("soundfile", "soxr")
    )
    try:
        with sounds.SoundFile(file) as sound:
            samples = sound.read(_LONGEST_SECONDS * sound.samplerate, "float32", always_2d=True)
            if not len(samples):
                raise sounds.SoundFileError("it is empty")
            return resampling.resample(samples.mean(axis=1), sound.samplerate, rate)
    except sounds.SoundFileError as error:
        raise ValueError(f"{name_of(file)} is no readable sound ({error}). Remove it.") from error


def name_of(file: Media) -> str:
    return str(file) if isinstance(file, Path) else f"a file of {len(file.getvalue()):,} bytes"
