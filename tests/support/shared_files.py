"""Files through which a test and a rank talk.

A rank may still run an over-run after the last reply has come, so neither side can wait for the
other to be idle.
"""


def write_whole(path, text):
    """A reader sees the old text or the new, and never the empty file between them."""
    draft = path.with_suffix(".new")
    draft.write_text(text)
    draft.replace(path)


def finished_lines(path):
    """Without a last line that is still being written."""
    return path.read_text().split("\n")[:-1]
