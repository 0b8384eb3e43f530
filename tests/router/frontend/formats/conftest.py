import shutil
from functools import cache

import pytest

from tests.support.call_writers import OWN_VOCABULARY, TRL, Family
from tests.support.chats import Chats


@pytest.fixture(scope="session")
def family(published, granite, tmp_path_factory):
    """By its name. Those with no vocabulary of their own use the tiny checkpoint's."""

    @cache
    def load(name):
        if name in OWN_VOCABULARY:
            return Family(name, published(name))
        folder = shutil.copytree(granite, tmp_path_factory.mktemp("family") / "model")
        if name == "granite":
            return Family(name, Chats(folder, "list"))
        template = TRL.locate_file(f"trl/chat_templates/{name}.jinja").read_text()
        return Family(name, Chats(folder, "llama" if "llama" in name else "json", template))

    return load
