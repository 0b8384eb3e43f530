from functools import cache

import pytest

from tests.support.published_chats import PublishedChats


@pytest.fixture(scope="session")
def published(tmp_path_factory):
    """A family's chats, by its name."""
    return cache(lambda name: PublishedChats(tmp_path_factory.mktemp("published"), name))
