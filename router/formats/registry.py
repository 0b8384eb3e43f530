"""Every chat format. A checkpoint gets the first that matches its tokens and template."""

from paceline.router.formats.chat_format import AddedTokens, ChatFormat
from paceline.router.formats.families.deepseek import DeepSeekFormat
from paceline.router.formats.families.gemma import GemmaFormat
from paceline.router.formats.families.glm import GlmFormat
from paceline.router.formats.families.granite import GraniteFormat
from paceline.router.formats.families.harmony import HarmonyFormat
from paceline.router.formats.families.hy import HyFormat
from paceline.router.formats.families.kimi import KimiFormat
from paceline.router.formats.families.llama import LlamaFormat
from paceline.router.formats.families.mimo import MimoFormat
from paceline.router.formats.families.minimax import MiniMaxFormat
from paceline.router.formats.families.qwen_coder import QwenCoderFormat
from paceline.router.formats.marked import MarkedFormat

FORMATS: tuple[type[ChatFormat], ...] = (
    HarmonyFormat,
    GemmaFormat,
    KimiFormat,
    DeepSeekFormat,
    HyFormat,
    GlmFormat,
    MiniMaxFormat,
    GraniteFormat,
    MimoFormat,
    QwenCoderFormat,
    LlamaFormat,
    MarkedFormat,  # Qwen 2.5 and 3, and any model without tools
)


def choose_format(added: AddedTokens, template: str) -> ChatFormat:
    return next(kind for kind in FORMATS if kind.matches(added, template))(added, template)
