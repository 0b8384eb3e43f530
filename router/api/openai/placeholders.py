"""What a text-only model reads in place of a picture or a file.

A client cannot take back what its history holds, so a refusal would end the conversation.
"""


def placeholder(kind: str) -> str:
    """`kind` is a noun, such as "image"."""
    return f"[{kind} omitted: this model reads only text, and cannot see it]"
