"""The driver's API, against a small library that answers as the environment tells it to."""

import subprocess

import pytest

from paceline.cluster.planning import gpus
from paceline.cluster.planning.hardware import choose_hardware
from paceline.cluster.planning.settings import Settings
from paceline.common.errors import StartupError

DRIVER = r"""
#include <stdio.h>
#include <stdlib.h>
int cuInit(unsigned flags) { return atoi(getenv("INIT_RESULT")); }
int cuDriverGetVersion(int* version) { *version = 12080; return 0; }
int cuDeviceGetCount(int* count) { *count = 2; return 0; }
int cuDeviceGet(int* device, int index) { *device = 7 + index; return 0; }
int cuDeviceGetName(char* name, int size, int device) {
  snprintf(name, size, "Card %d", device);
  return 0;
}
int cuDeviceTotalMem_v2(size_t* bytes, int device) { *bytes = device * 10000000000; return 0; }
int cuDeviceGetAttribute(int* value, int which, int device) {
  *value = which == 75 ? device + 1 : which == 76 ? 6 : -1;
  return 0;
}
int cuGetErrorName(int error, const char** name) {
  *name = error == 803 ? "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH" : NULL;
  return *name == NULL;
}
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("driver") / "driver.so"
    command = ["c++", "-x", "c", "-", "-shared", "-fPIC", "-o", path]
    subprocess.run(command, input=DRIVER, text=True, check=True)
    return path


@pytest.fixture(autouse=True)
def _driver(library, monkeypatch, tmp_path):
    monkeypatch.setattr(gpus, "_LIBRARY", str(library))
    monkeypatch.setattr(gpus, "_KERNEL_MODULE", tmp_path / "version")
    monkeypatch.setenv("INIT_RESULT", "0")


def test_cards_and_the_driver_are_described(tmp_path):
    assert gpus.find_gpus() == [gpus.Gpu("Card 7", 70e9, 86), gpus.Gpu("Card 8", 80e9, 96)]
    assert gpus.describe_driver() == "one for CUDA 12.8"
    (tmp_path / "version").write_text("NVRM version: NVIDIA UNIX x86_64 Kernel Module  570.86.15 ")
    assert gpus.describe_driver() == "570.86.15, for CUDA 12.8"


def test_ranks_need_cards_of_one_kind():
    assert choose_hardware(Settings(ranks=1)).gpu.name == "Card 7"
    with pytest.raises(StartupError, match=r"the GPUs differ \(Card 7, Card 8\)"):
        choose_hardware(Settings())


@pytest.mark.parametrize("result", ["34", "100"], ids=["a stub", "no device"])
def test_a_driver_with_nothing_behind_it_means_the_cpu(result, monkeypatch):
    monkeypatch.setenv("INIT_RESULT", result)
    assert choose_hardware(Settings()).device == "cpu"


@pytest.mark.parametrize(
    ("result", "name"), [("803", "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"), ("12345", "unnamed")]
)
def test_a_broken_driver_is_no_reason_to_use_the_cpu(result, name, monkeypatch):
    monkeypatch.setenv("INIT_RESULT", result)
    with pytest.raises(StartupError, match=f"cuInit gave error {result}, {name}"):
        choose_hardware(Settings())
    assert choose_hardware(Settings(device="cpu")).device == "cpu"


def test_a_library_may_be_missing_but_not_damaged(tmp_path, monkeypatch):
    monkeypatch.setattr(gpus, "_LIBRARY", str(path := tmp_path / "other.so"))
    assert (gpus.find_gpus(), gpus.describe_driver()) == ([], "")
    path.write_text("not a library")
    with pytest.raises(StartupError, match=r"driver does not work .*other\.so"):
        gpus.find_gpus()
