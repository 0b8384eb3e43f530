"""Text as an editor or a shell may have written it. Nothing is ever guessed or replaced."""

import codecs

# UTF-32's little-endian mark begins with UTF-16's.
_MARKS = {
    (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE): "utf-32",
    (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE): "utf-16",
}


class NotText(ValueError):
    """Its message reads on from the name of the input."""


def encoding_of(data: bytes) -> str:
    """UTF-8, or what a byte-order mark says. The first four bytes are enough."""
    encoding = next((name for marks, name in _MARKS.items() if data.startswith(marks)), "utf-8")
    if encoding == "utf-8" and b"\0" in data:
        raise NotText(
            "has zero bytes, so it is binary, or UTF-16 with no byte-order mark; save it as UTF-8"
        )
    return encoding


def decode_text(data: bytes) -> str:
    """Any kind of line end becomes a newline."""
    encoding = encoding_of(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        guess = ", so it may be Latin-1 or Windows-1252" if encoding == "utf-8" else ""
        raise NotText(
            f"is not valid {encoding.upper()} (byte 0x{data[error.start]:02x} at offset "
            f"{error.start}){guess}; save it as UTF-8"
        ) from None
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
