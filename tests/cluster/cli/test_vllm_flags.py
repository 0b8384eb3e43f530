"""Launch lines from vLLM's recipes and charts, as far as the settings that they come to."""

import shlex

import pytest
import torch
import typer
from typer.testing import CliRunner

from paceline.cluster.cli.options import read_settings
from paceline.cluster.cli.serve import serve
from paceline.cluster.cli.text_input import BadInput
from paceline.cluster.cli.vllm_command import VllmCommand
from paceline.cluster.planning.settings import Settings
from paceline.cluster.planning.vllm import table
from paceline.cluster.planning.vllm.translation import settings_from, translate
from paceline.proto.system.errors import StartupError
from tests.checkpoints import make_fp8


@pytest.fixture
def launch(granite, monkeypatch):
    """The settings that differ from the defaults. MODEL in a line stands for a tiny one."""
    monkeypatch.delenv("PACELINE_DEVICE")
    app, seen = typer.Typer(), []

    def record(model, **flags):
        seen.append((model, read_settings(**flags).model_dump(exclude_defaults=True, mode="json")))

    record.__signature__ = serve.__signature__
    app.command(cls=VllmCommand)(record)

    def run(line, model=granite):
        words = shlex.split(line.replace("MODEL", str(model)))
        result = CliRunner().invoke(app, words, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        assert seen[-1][0] == str(model)
        return seen[-1][1]

    return run


@pytest.mark.parametrize(
    ("line", "settings", "remarks"),
    [
        (
            "MODEL --port 8001 --tensor-parallel-size 2 -dp 2 --max-model-len 32K -ep "
            "--reasoning-parser qwen3 --enable-auto-tool-choice --tool-call-parser hermes",
            {"http_port": 8001, "ranks": 4, "max_model_len": 32768},
            6,
        ),
        (
            "--model MODEL --host 0.0.0.0 --gpu_memory_utilization 0.8 --dtype bfloat16 "
            "--no-enable-prefix-caching --max-model-len=1.5k --kv-cache-dtype auto",
            {"host": "0.0.0.0", "gpu_memory_utilization": 0.8, "prefix_cache": False}
            | {"max_model_len": 1500},
            2,
        ),
        (
            "--trust-remote-code MODEL --served-model-name a b c --max-model-len -1 -O3 "
            "-cc.cudagraph_mode=FULL --cudagraph-capture-sizes 1 2 4 --load-format safetensors",
            {"served_model_name": "a", "other_model_names": ["b", "c"]},
            4,
        ),
        (
            """MODEL -sc '{"method":"qwen3_next_mtp","num_speculative_tokens":2}' -q int8""",
            {"speculate": "mtp", "max_drafts": 2, "quantization": "int8"},
            0,
        ),
        (
            "MODEL --speculative-config.method eagle3 --speculative_config.model some/drafter "
            "--speculative-config.draft_tensor_parallel_size 1",
            {"speculate": "eagle3", "draft_model": "some/drafter"},
            1,
        ),
        (
            "MODEL -n 2 -r 1 --master-addr ::1 --master-port 99 --headless --shutdown-timeout 5",
            {"nodes": 2, "node_index": 1, "leader": "[::1]:99", "drain_timeout": 5},
            1,
        ),
        (
            """MODEL --allowed-origins '["http://A.example/"]' --hf-overrides.rope_theta 5e5""",
            {"allowed_origins": ["http://a.example"], "hf_overrides": {"rope_theta": 5e5}},
            0,
        ),
        # As released, where the model may follow any flag and a value may be anything.
        ("--served-model-name a MODEL", {"served_model_name": "a"}, 0),
        ("--no-run-ahead --api-key -k MODEL", {"run_ahead": False, "api_key": "-k"}, 0),
        ("--api-key 007 --ranks numa -- MODEL", {"api_key": "007", "ranks": "numa"}, 0),
    ],
)
def test_a_line(launch, line, settings, remarks):
    found = launch(line)
    assert len(found.pop("remarks", ())) == remarks
    assert found == settings


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_line_wins_over_a_config_file_and_that_over_variables(
    launch, granite, tmp_path, monkeypatch, encoding
):
    lines = [f"model: {granite}", "port: 1", "max_num_seqs: 3", "served-model-name: 7"]
    lines += ["enable-prefix-caching: false", "api-key: [key]", "speculative-config:"]
    lines += ["  method: suffix"]
    (path := tmp_path / "a.yaml").write_text("\r\n".join(lines), encoding)
    monkeypatch.setenv("PACELINE_MAX_NUM_SEQS", "9")
    assert launch(f"--http-port 2 --config {path}") == {
        **{"http_port": 2, "max_num_seqs": 3, "served_model_name": "7", "prefix_cache": False},
        **{"api_key": "key", "speculate": "ngram", "suffix_cache": True},
    }
    path.write_text("port: [1")
    with pytest.raises(BadInput, match=r"a\.yaml is not YAML"):
        launch(f"MODEL --config {path}")


def test_a_config_files_words_stay_as_written(launch, tmp_path):
    lines = ["model: other", "api-key: 0123", "served-model-name: 3.10", "speculate: off"]
    lines += ["enable-lora: false", "disable-log-stats: no", "revision:"]
    lines += ["default-chat-template-kwargs: {day: 2024-01-01}"]
    (path := tmp_path / "a.yaml").write_text("\n".join(lines))
    found = launch(f"--config {path} --default-chat-template-kwargs.a 1 --trust-remote-code MODEL")
    assert len(found.pop("remarks")) == 3
    assert found == {
        **{"api_key": "0123", "served_model_name": "3.10", "speculate": "off"},
        "default_chat_template_kwargs": {"day": "2024-01-01", "a": 1},
    }
    path.write_text("api-key:")
    for line, cause in (f"--config {path}", "empty api-key"), ("--model other", "given twice"):
        with pytest.raises(BadInput, match=cause):
            launch(f"MODEL {line}")


def test_vllms_variable_sets_the_key(launch, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "theirs")
    assert launch("MODEL") == {"api_key": "theirs"}
    monkeypatch.setenv("PACELINE_API_KEY", "ours")
    assert launch("MODEL") == {"api_key": "ours"}


def test_one_run_names_all_that_are_refused_and_no_secret(launch):
    causes = {
        "-pp 2": "--pipeline-parallel-size: .*use --ranks",
        "--kv-cache-dtype fp8": "--kv-cache-dtype: KV is always in fp16",
        "--enable-lora": "--enable-lora: merge",
        "--hf-token hf_secret": "--hf-token: set HF_TOKEN",
        "--api-key secret1 secret2": "--api-key: there is one key",
        "--max-modl-len 4": "--max-modl-len: .*did you mean --max-model-len",
        "--max-drafts 32": "--max-drafts 32: input should be less",
        "--allowed-origins localhost": "--allowed-origins localhost: an origin is",
        """-sc '{"method": "eagle"}'""": "--speculative-config: the method must be one of",
        "--dtype half": "--dtype half: this checkpoint runs in bfloat16",
        "-q fp8": "--quantization fp8: this checkpoint is not quantised; use int8",
        "--tool-call-parser glm45": "--tool-call-parser glm45: .* as for hermes",
        "--reasoning-parser gemma4": "--reasoning-parser gemma4: .* as for qwen3",
    }
    with pytest.raises(StartupError, match=f"^{len(causes)} flags cannot be used") as refusal:
        launch(f"MODEL {' '.join(causes)}")
    for cause in causes.values():
        refusal.match(f"\n  {cause}")
    assert "secret" not in str(refusal.value)


def test_a_quantisation_is_checked_against_the_checkpoint(launch, granite_copy):
    assert launch("MODEL -q fp8", make_fp8(granite_copy)).keys() == {"remarks"}
    with pytest.raises(StartupError, match="is in fp8, which needs no flag"):
        launch("MODEL -q awq_marlin", granite_copy)


def test_no_flag_in_the_table_is_dropped_in_silence(granite):
    assert {*table.RENAMED.values()} <= Settings.model_fields.keys()
    for name in (*table.ALWAYS, *table.TUNING):
        value = next(iter(table.ALWAYS[name].values), 1) if name in table.ALWAYS else 1
        assert len(translate(str(granite), {name: value}, ())["remarks"]) == 1
    for name, advice in table.INSTEAD.items():
        with pytest.raises(StartupError) as refusal:
            translate(str(granite), {name: 1}, Settings.model_fields)
        assert advice in str(refusal.value)


def test_keywords_as_a_script_writes_them(granite):
    flags = {"tensor_parallel_size": 2, "dtype": torch.bfloat16, "tokenizer": None}
    assert settings_from(str(granite), flags).ranks == 2
    with pytest.raises(StartupError, match="--port: it is only for paceline serve"):
        settings_from(str(granite), {"port": 1})
