"""A checked request for text, and the scope within which it may share caches."""

import hashlib
import json
from dataclasses import dataclass

from paceline.proto.wire_pb2 import SamplingParameters
from paceline.router.frontend.formats.chat_format import ChatFormat
from paceline.router.frontend.formats.tool_set import ToolSet
from paceline.router.request import Request


@dataclass(frozen=True)
class TextRequest(Request):
    """A request, with what it takes to read its tokens as text."""

    chat_format: ChatFormat | None = None  # None: a completion, which is all text
    tools: ToolSet | None = None


def confine(parameters: SamplingParameters, tenant: int, *, offline: bool) -> None:
    """Makes `cache_salt` stand for the request's whole scope.

    A hit in the prefix cache confirms a guessed prompt, and an accepted draft a guessed reply. So a
    request shares prefixes only under its own key, and replies only in a scope that its client
    named. An `offline` engine has only one client.
    """
    options = parameters.options
    parameters.shares_replies = offline or bool(options.cache_salt or options.prompt_cache_key)
    scope = json.dumps([tenant, options.cache_salt, options.prompt_cache_key])
    options.cache_salt = hashlib.sha256(scope.encode()).hexdigest()
    options.ClearField("prompt_cache_key")
