import io

import numpy as np
import soundfile


def clip(seconds, rate=24000, channels=1, kind="wav"):
    """A sound file with a rising tone."""
    time, file = np.arange(int(seconds * rate)) / rate, io.BytesIO()
    wave = 0.5 * np.sin(2 * np.pi * (200 + 300 * time) * time)
    soundfile.write(file, np.stack([wave] * channels, 1), rate, format=kind)
    return file.getvalue()
