from array import array

from paceline.cluster.planning.fitting import plan_launches
from paceline.cluster.planning.settings import Settings
from paceline.kernels.cpu.backend import CpuBackend
from paceline.kernels.interface.sizes import BLOCK_ROWS
from paceline.proto.wire_pb2 import DraftSpan
from paceline.worker.parallel.dispatch import Alone
from paceline.worker.spec.families.registry import read_config
from paceline.worker.step.loading import load_model
from tests.support.drafters import DflashOracle


def test_a_dflash_block_stays_out_of_blocks_that_were_taken_back(llama, tmp_path):
    DflashOracle(llama, tmp_path / "drafter")
    launch = plan_launches(
        str(llama), Settings(device="cpu", draft_model=str(tmp_path / "drafter"))
    )[1]
    model, drafter, *_ = load_model(launch, read_config(llama), CpuBackend(1), Alone())
    model.caches.allocate(2)
    cache = drafter._attentions[0]._pool.cache
    keys = cache.keys.zero_().view(-1, cache.kv_heads * BLOCK_ROWS * cache.head_size)
    drafter.draft([DraftSpan(position=13, tokens=[5], count=2)], {0: array("i", [0, 1])})
    assert keys[0].any()
    assert not keys[1].any()
