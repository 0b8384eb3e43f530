"""What a text-only model reads in place of a picture or a file.

A client cannot take back what its history holds, so a refusal would end the conversation.
"""

from collections.abc import Iterable, Sequence

from paceline.router.api.openai.bodies import Message
from paceline.router.core.errors import InvalidRequest

NOUNS = {
    **dict.fromkeys(["image", "input_image", "image_url", "computer_screenshot"], "image"),
    **dict.fromkeys(["input_file", "file", "container_upload"], "file"),
    **dict.fromkeys(["input_audio", "audio_url", "audio"], "audio"),
    **dict.fromkeys(["input_video", "video_url", "input_video_reference", "video"], "video"),
    "encrypted_content": "encrypted text",
}


def placeholder(kind: str) -> str:
    """`kind` is a noun, such as "image"."""
    return f"[{kind} omitted: this model reads only text, and cannot see it]"


def placeholder_for(part_type: str) -> str:
    return placeholder(NOUNS.get(part_type) or f"content of type {part_type!r:.40}")


def check_question(
    unread: Iterable[str], messages: Sequence[Message], has_tools: bool, field: str
) -> None:
    """Refuses a plain question about a picture, whose answer could only be a guess.

    `unread` has the types of what the model cannot read in the last message, if that is a user's.
    An agent is spared: it sends its tools' pictures as a user's, and sends again what was refused.
    """
    if has_tools or any(each.tool_calls or each.role == "tool" for each in messages):
        return
    for kind in unread:
        message = f"content of type {kind!r:.40} is not supported; this model reads only text"
        raise InvalidRequest(message, field)
