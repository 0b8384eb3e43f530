import pytest

from paceline.cluster.planning.fitting import plan_launches
from paceline.cluster.planning.settings import Settings
from paceline.common.errors import StartupError
from tests.support.servers import SECRET

GROUP = {"nodes": 2, "leader": "127.0.0.1:29500", "cluster_secret": SECRET, "ranks": 2}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"node_index": 2}, "not below --nodes 2"),
        ({"ranks": 3}, "not a multiple"),
        ({"leader": None}, "need --leader"),
        ({"leader": "http://host:1"}, "need --leader"),
        ({"leader": "0.0.0.0:1"}, "need --leader"),
        ({"cluster_secret": "short"}, "at least 16"),
    ],
)
def test_flags_that_make_no_group(changes, message, tmp_path):
    with pytest.raises(StartupError, match=message):
        plan_launches(str(tmp_path), Settings(**GROUP | changes))
