class StartupError(Exception):
    """The cluster cannot start. The message is one line that names the cause."""


class WireError(Exception):
    """A message broke the step protocol. The ranks can no longer be trusted to agree."""
