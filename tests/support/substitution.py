def substitute(owner, name, value):
    """Like setattr, but a fault whose target was renamed fails rather than do nothing."""
    assert hasattr(owner, name), f"{owner} has no {name}"
    setattr(owner, name, value)
