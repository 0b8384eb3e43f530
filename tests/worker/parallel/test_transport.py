import pytest
import torch
import torch.distributed as dist

from paceline.worker.parallel.placement import Placement
from paceline.worker.parallel.transport import TorchTransport


@pytest.mark.filterwarnings("error")
def test_torch_warns_of_no_collective(monkeypatch):
    """Every rank would log the warning at every start."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    rows = torch.arange(6).view(3, 2)
    transport = TorchTransport.join("gloo", Placement(), rows.device, dist.HashStore())
    try:
        assert torch.equal(transport.gather(rows), rows)
        assert torch.equal(transport.sum_share(rows), rows)
        assert torch.equal(transport.exchange(rows, [3], [3]), rows)
    finally:
        dist.destroy_process_group()
