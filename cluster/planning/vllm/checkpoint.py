"""The flags that say what a checkpoint is. Paceline reads that from its files, and checks them."""

from functools import cached_property
from pathlib import Path
from typing import Any

from paceline.cluster.planning.edits import described, edited_files
from paceline.cluster.planning.model_source import fetch_description
from paceline.cluster.planning.settings import Settings
from paceline.cluster.planning.vllm.values import Refused
from paceline.proto.model.files import read_json
from paceline.router.formats.chat_format import ChatFormat
from paceline.router.formats.registry import choose_format
from paceline.router.formats.template import ChatTemplate
from paceline.router.formats.tokenizer import read_added_tokens
from paceline.worker.spec.families.registry import text_settings

_DTYPES = {"half": "float16", "float": "float32"}
_METHODS = {
    **dict.fromkeys(["awq_marlin", "auto_awq"], ("awq",)),
    **dict.fromkeys(["gptq_marlin", "auto_gptq"], ("gptq",)),
    **dict.fromkeys(["modelopt_fp4", "modelopt_mixed"], ("modelopt",)),
    "moe_wna16": ("awq", "gptq"),
    "gpt_oss_mxfp4": ("mxfp4",),
}
_ANY_VOCABULARY = 1 << 32


class Claims:
    """Each method returns the fact that its flag agrees with."""

    def __init__(self, model: str, settings: Settings) -> None:
        self._model, self._settings = model, settings

    def dtype(self, asked: str) -> str:
        if asked == "auto":
            return "weights keep the checkpoint's type"
        config = self._facts[0]
        stored = config.get("dtype") or config.get("torch_dtype")
        held = "float16" if stored == "float16" else "bfloat16"
        if _DTYPES.get(asked, asked) != held:
            raise Refused(f"this checkpoint runs in {held}; use auto")
        return f"this checkpoint runs in {held}"

    def quantization(self, asked: str) -> str:
        stated = self._facts[0]["quantization_config"]
        method = stated.get("quant_method") if isinstance(stated, dict) else None
        if not method:
            raise Refused("this checkpoint is not quantised; use int8 or int4, or one that is")
        if method not in _METHODS.get(asked, (asked,)):
            raise Refused(f"this checkpoint is in {method}, which needs no flag")
        return f"this checkpoint is in {method}"

    def tool_call_parser(self, asked: str) -> str:
        chat_format = self._facts[1]
        return _agree("calls", asked, chat_format.call_parsers if chat_format.takes_tools else ())

    def reasoning_parser(self, asked: str) -> str:
        chat_format = self._facts[1]
        names = chat_format.reasoning_parsers if chat_format.thinking else ()
        return _agree("reasoning", asked, names)

    @cached_property
    def _facts(self) -> tuple[dict[str, Any], ChatFormat]:
        original = fetch_description(self._model, self._settings.revision)
        with described(original, edited_files(original, self._settings)) as folder:
            return text_settings(read_json(folder / "config.json"), folder), _format_in(folder)


def _format_in(folder: Path) -> ChatFormat:
    return choose_format(read_added_tokens(folder, _ANY_VOCABULARY), ChatTemplate(folder).source)


def _agree(part: str, asked: str, names: tuple[str, ...]) -> str:
    if not names:
        raise Refused(f"this checkpoint has no tokens or template for {part}; leave it out")
    if asked not in names:
        raise Refused(f"this checkpoint writes {part} as for {names[0]}; leave it out")
    return f"that is how this checkpoint writes {part}"
