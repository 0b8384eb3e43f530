import gc
import os
import shutil
import signal

import grpc
import pytest
import torch
from hypothesis import settings
from smg_grpc_proto.generated.vllm_engine_pb2_grpc import VllmEngineStub

pytest.register_assert_rewrite("tests.support.clusters")

from tests.checkpoints import write_checkpoint  # noqa: E402
from tests.support.clock import Clock  # noqa: E402
from tests.support.clusters import running_cluster  # noqa: E402

# The tests of the GPU path name their device; all the others are for the CPU.
os.environ["PACELINE_DEVICE"] = "cpu"
# A shell that runs the tests in the background has Ctrl-C ignored, which commands would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # its idle threads would spin on the other workers' cores
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.register_profile("long", settings.get_profile("seeded"), max_examples=1000)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--every-layout", action="store_true", help="of 1, 2, 3, 4 and 8 ranks")
    parser.addoption("--frontends", type=int, help="--api-server-count of all but plain servers")


def pytest_configure(config):
    if count := config.getoption("--frontends"):
        os.environ["PACELINE_API_SERVER_COUNT"] = str(count)


def pytest_collection_modifyitems(items):
    """Among the last, this long file would leave the other workers idle."""
    items.sort(key=lambda item: item.path.name != "test_sampler.py")


def pytest_collection_finish():
    gc.freeze()  # or every full collection would walk torch and transformers


def pytest_sessionfinish():
    gc.unfreeze()  # or extension modules report leaks at exit


@pytest.fixture(scope="session")
def granite(tmp_path_factory):
    return write_checkpoint("granitemoe", tmp_path_factory.mktemp("granitemoe"))


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return write_checkpoint("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def hybrid(tmp_path_factory):
    return write_checkpoint("qwen3_5_moe", tmp_path_factory.mktemp("hybrid"))


@pytest.fixture(scope="session")
def higgs(tmp_path_factory):
    from tests.support.higgs import write_higgs  # its models are slow to import

    return write_higgs(tmp_path_factory.mktemp("higgs"))


@pytest.fixture
def granite_copy(granite, tmp_path):
    return shutil.copytree(granite, tmp_path / "model")


@pytest.fixture
def clock(monkeypatch):
    """The clock of the supervisors that the test starts."""
    return Clock(monkeypatch)


@pytest.fixture(scope="session")
def cluster(granite):
    """Two homes with every speed-up on, shared by the tests of the APIs."""
    with running_cluster(
        granite, data_parallel_size=2, max_model_len=400, served_model_name="tiny"
    ) as running:
        yield running


@pytest.fixture(scope="session")
def sdk(cluster):
    import openai  # only the tests of the HTTP API need it

    with openai.OpenAI(base_url=f"{cluster.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture(scope="session")
def channel(cluster):
    with grpc.insecure_channel(cluster.address) as opened:
        yield opened


@pytest.fixture(scope="session")
def stub(channel):
    return VllmEngineStub(channel)


@pytest.fixture(scope="session")
def plain(granite):
    with running_cluster(granite, plain=True) as running:
        yield running
