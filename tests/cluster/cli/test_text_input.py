"""Text from any editor or shell is what a clean file would give, or is refused with the cause."""

import io
import os

import pytest
import trustme

from paceline.cluster.cli.text_input import BadInput, read_argument, read_authorities, read_text

TEXT = "Un café, s'il vous plaît\nmerci\n"


@pytest.fixture(params=["standard input", "file"])
def read(request, monkeypatch, tmp_path):
    def read(data):
        if request.param == "file":
            (tmp_path / "text").write_bytes(data)
            return read_text(tmp_path / "text")
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(data)))
        return read_argument("-", "the prompt")

    return read


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
def test_a_byte_order_mark_and_crlf(read, encoding):
    assert read(("\ufeff" + TEXT.replace("\n", "\r\n")).encode(encoding)) == TEXT
    assert read(TEXT.encode()) == TEXT


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (
            TEXT.encode("latin-1"),
            r"not valid UTF-8 \(byte 0xe9 at offset 6\), so it may be Latin-1",
        ),
        ("plain".encode("utf-16-le"), "UTF-16 with no byte-order mark"),
        (TEXT.encode("utf-16")[:-1], "not valid UTF-16"),
    ],
)
def test_what_cannot_be_known_is_refused(read, data, cause):
    with pytest.raises(BadInput, match=cause):
        read(data)


def test_an_argument():
    assert read_argument("é\r\n", "the prompt") == "é\r\n"
    with pytest.raises(BadInput, match="the prompt is not valid UTF-8"):
        read_argument(os.fsdecode(TEXT.encode("latin-1")), "the prompt")


def test_certificates(tmp_path):
    pem, path = trustme.CA().cert_pem.bytes(), tmp_path / "ca.pem"
    path.write_text(pem.decode(), "utf-16", newline="\r\n")
    assert read_authorities(path) == pem
    path.write_text("")
    with pytest.raises(BadInput, match="holds no PEM certificate"):
        read_authorities(path)
