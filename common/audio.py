"""Writes audio files from 16-bit mono samples, for the router and the command line."""

import io
import struct

import numpy as np
import soundfile

from paceline.proto.tokens import SAMPLE_RATE

MEDIA_TYPES = {"wav": "audio/wav", "pcm": "audio/pcm", "flac": "audio/flac", "mp3": "audio/mpeg"}
_UNKNOWN_SIZE = 0xFFFFFFFF
# The chunk's size, integer samples, one channel, samples and bytes a second, a sample's size.
_FORMAT = struct.pack("<IHHIIHH", 16, 1, 1, SAMPLE_RATE, 2 * SAMPLE_RATE, 2, 16)


def wav_header(size: int = _UNKNOWN_SIZE) -> bytes:
    """Leave out the size for a stream, whose length is not yet known."""
    whole = struct.pack("<I", min(size + 36, _UNKNOWN_SIZE))
    return b"RIFF%bWAVEfmt %bdata%b" % (whole, _FORMAT, struct.pack("<I", size))


def audio_file(samples: bytes, kind: str) -> bytes:
    if kind in ("pcm", "wav"):
        return samples if kind == "pcm" else wav_header(len(samples)) + samples
    file = io.BytesIO()
    # With no samples at all, these two would not even have a header.
    soundfile.write(file, np.frombuffer(samples or bytes(2), "<i2"), SAMPLE_RATE, format=kind)
    return file.getvalue()
