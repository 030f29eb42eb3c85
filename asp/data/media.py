"""Open images and sounds."""

from __future__ import annotations

import io
from pathlib import Path
from typing import Any

import numpy as np

from asp._optional import require

TEXT, IMAGE, SOUND = "text", "image", "sound"
_IMAGES = ".jpg .jpeg .jfif .png .bmp .gif .webp .avif .tif .tiff .ppm .pgm"
_SOUNDS = ".wav .flac .mp3 .ogg .opus .aiff .aif"
KINDS = dict.fromkeys(_IMAGES.split(), IMAGE) | dict.fromkeys(_SOUNDS.split(), SOUND)
_SOUND_MARKS = (b"fLaC", b"OggS", b"ID3", b"FORM", b"\xff\xfb", b"\xff\xf3", b"\xff\xf2")
_LONGEST_SECONDS = 30  # Whisper hears no more, and other models' memory grows with its square.
_WIDEST_ASPECT = 50  # Processors enlarge the short side, so a thin image would become huge.
_MOST_PIXELS = 50_000_000
Media = Path | io.BytesIO


def kind_of(value: Any) -> str:
    """Classify a sample. The datasets library stores media as {"bytes": ..., "path": ...}."""
    if isinstance(value, dict) and value.keys() == {"bytes", "path"}:
        value = io.BytesIO(value["bytes"]) if value["bytes"] else Path(value["path"])
    if isinstance(value, io.BytesIO):
        start = value.getvalue()[:12]
        return SOUND if start.startswith(_SOUND_MARKS) or start.endswith(b"WAVE") else IMAGE
    return KINDS.get(value.suffix.lower(), IMAGE) if isinstance(value, Path) else TEXT


def open_image(file: Media) -> Any:
    """Return the image upright and in 8-bit RGB, as a viewer shows it."""
    images, ops, stat = (
        require(f"PIL.{name}", "reading images", extra="data")
        for name in ("Image", "ImageOps", "ImageStat")
    )
    try:
        with images.open(file) as stored:
            stored.draft(None, (2048, 2048))  # This decodes a huge JPEG at a reduced size.
            if stored.width * stored.height > _MOST_PIXELS:
                raise ValueError(f"{name_of(file)} has over {_MOST_PIXELS:,} pixels. Shrink it.")
            image = ops.exif_transpose(stored)
    except (OSError, SyntaxError, images.DecompressionBombError) as error:
        raise ValueError(f"{name_of(file)} is no readable image ({error}). Remove it.") from error
    width, height = (min(side, _WIDEST_ASPECT * min(image.size)) for side in image.size)
    left, top = (image.width - width) // 2, (image.height - height) // 2
    image = image.crop((left, top, left + width, top + height))
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these at 255.
        pixels = np.nan_to_num(np.array(image, np.float32), posinf=0, neginf=0)
        pixels -= min(0, pixels.min())
        peak = pixels.max()
        white = next((level for level in (1, 255, 4095, 65535) if peak <= level), peak)
        image = images.fromarray((pixels * (255 / white)).round().astype(np.uint8))
    if not image.has_transparency_data:
        return image.convert("RGB")
    image = image.convert("RGBA")
    visible = stat.Stat(image.convert("L"), image.getchannel("A"))
    is_light = visible.sum[0] > 224 * visible.count[0]  # Light strokes would vanish on white.
    background = images.new("RGBA", image.size, "black" if is_light else "white")
    return images.alpha_composite(background, image).convert("RGB")


def open_sound(file: Media, rate: int) -> Any:
    """Return the start of the sound, in one channel and at `rate` samples a second."""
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
