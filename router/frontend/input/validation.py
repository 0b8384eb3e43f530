"""The one validator behind every API. Nothing that it has not checked reaches the scheduler."""

from collections.abc import Collection
from functools import partial
from pathlib import Path

from paceline.proto.control_pb2 import Limits, Model
from paceline.proto.inference_pb2 import Chat, GenerateRequest, VerifyRequest
from paceline.proto.wire_pb2 import SamplingParameters
from paceline.router.errors import InvalidRequest, check_count
from paceline.router.frontend.formats.escaping import unescaped
from paceline.router.frontend.formats.tokenizer import Tokenizer
from paceline.router.frontend.input.chat_prompt import ChatPrompts, Rendered
from paceline.router.frontend.input.constraints import (
    bad_word_tokens,
    enforce_tools,
    grammar_source,
)
from paceline.router.frontend.input.lengths import Lengths
from paceline.router.frontend.input.sampling import (
    MAX_BIASES,
    normalise_options,
    read_defaults,
    routed_experts_wanted,
    wants_processed_logprobs,
)
from paceline.router.frontend.input.text_request import TextRequest
from paceline.router.request import token_bytes

MAX_STOPS = 16
MAX_STOP_LENGTH = 256
MAX_STOP_IDS = 256
MAX_ALLOWED_IDS = 4096


class Validator:
    """Turns what a client asked for into a request that can run, or refuses it by name."""

    def __init__(self, model: Model, limits: Limits) -> None:
        self.tokenizer = Tokenizer(Path(model.folder), optional=model.dummy)
        self.chats = ChatPrompts(model, self.tokenizer)
        self.lengths, self.defaults = Lengths(limits), read_defaults(model, Path(model.folder))
        self._model, self._limits = model, limits

    @property
    def max_length(self) -> int:
        return self.lengths.context

    def render(self, chat: Chat) -> Rendered:
        self.lengths.check_chat(chat.ByteSize())
        return self.chats.render(chat)

    def validate(self, raw: GenerateRequest, fresh_seed: int = 0) -> TextRequest:
        """This may take long on a long prompt, so call it off the event loop.

        A sampled request that has no seed gets `fresh_seed`.
        """
        return self._validate(raw, self._model.most_reply_tokens, fresh_seed)

    def validate_expected(self, raw: VerifyRequest) -> TextRequest:
        """Checks a request to verify a reply, whose tokens become the expected ones."""
        asked = GenerateRequest()
        asked.CopyFrom(raw.request)
        if asked.n > 1:
            raise InvalidRequest("token_ids are of one choice; give its own seed, and n 1", "n")
        if not raw.token_ids:
            raise InvalidRequest("token_ids is empty; give the reply's", "token_ids")
        self.check_ids("token_ids", raw.token_ids)
        asked.ClearField("logprobs")
        asked.ClearField("prompt_logprobs")
        asked.ClearField("return_routed_experts")
        asked.max_drafts = 0
        # This server's cap is not in the fingerprint, so a longer reply may be the model's too.
        cap = self._model.most_reply_tokens
        request = self._validate(asked, cap if len(raw.token_ids) <= cap else 0)
        if request.options.temperature and not asked.HasField("seed"):
            raise InvalidRequest("a sampled reply needs the seed that came with it", "seed")
        self.lengths.check_expected(asked, len(request.prompt), len(raw.token_ids))
        # One past the limit is enough to show that there are too many.
        request.parameters.expected_tokens.extend(raw.token_ids[: request.options.max_tokens + 1])
        return request

    def check_ids(self, name: str, ids: Collection[int]) -> None:
        size = self._model.vocab_size
        for token in (min(ids), max(ids)) if ids else ():
            if not 0 <= token < size:
                raise InvalidRequest(
                    f"{name} has token id {token!s:.20}, outside the vocabulary of {size}"
                )

    def _validate(self, raw: GenerateRequest, most_tokens: int, fresh_seed: int = 0) -> TextRequest:
        if self._model.HasField("speech"):
            raise InvalidRequest("this model only speaks; use Speak or /v1/audio/speech")
        self._check_lists(raw)
        defaults = {} if raw.ignore_generation_config else self.defaults.sampling
        options = normalise_options(raw, self._model, defaults)
        rendered = self.render(raw.chat) if raw.HasField("chat") else None
        if not raw.HasField("seed"):
            options.seed = fresh_seed if options.temperature else 0
        grammar = grammar_source(raw, self.tokenizer)
        prompt = self._prompt(raw, rendered, bool(grammar))
        tools = rendered.tools if rendered else None
        options.max_tokens = self._max_tokens(raw, len(prompt), most_tokens)
        self._check_prompt_logprobs(options, len(prompt))
        most_drafts = self._limits.max_drafts
        if raw.max_drafts > most_drafts or not raw.HasField("max_drafts"):
            options.max_drafts = most_drafts
        parameters = SamplingParameters(
            options=options,
            prompt_length=len(prompt),
            grammar=grammar,
            newline_ids=self.tokenizer.newline_ids,
            bad_words=bad_word_tokens(raw.bad_words, self.tokenizer),
        )
        for word in parameters.bad_words:
            self.check_ids("bad_words", word.ids)
        chat_format = self.chats.format
        if tools:
            tools = enforce_tools(tools, raw, parameters, chat_format, self.tokenizer)
        if parameters.call_openers or not (parameters.grammar and raw.grammar_from_first_token):
            parameters.thinking = chat_format.thinking_after(prompt, self.tokenizer.special_ids)
        chat_format.fit_rules(parameters, prompt, tools, self.chats.encoder)
        parameters.processed_logprobs = wants_processed_logprobs(parameters, self._model)
        stop_ids = frozenset(
            [*raw.stop_token_ids, *(() if raw.ignore_eos else self._model.eos_ids)]
        )
        return TextRequest(
            prompt,
            parameters,
            template_date=rendered.date if rendered else "",
            stop_ids=stop_ids,
            chat_format=chat_format if raw.HasField("chat") else None,
            tools=tools,
            routed_experts=routed_experts_wanted(parameters, self._model, self._limits),
        )

    def _check_lists(self, raw: GenerateRequest) -> None:
        check_count("stop", raw.stop, MAX_STOPS)
        if not all(0 < len(stop) <= MAX_STOP_LENGTH for stop in raw.stop):
            raise InvalidRequest(f"each stop string must have 1 to {MAX_STOP_LENGTH} characters")
        check_count("stop_token_ids", raw.stop_token_ids, MAX_STOP_IDS)
        self.check_ids("stop_token_ids", raw.stop_token_ids)
        check_count("allowed_token_ids", raw.allowed_token_ids, MAX_ALLOWED_IDS)
        self.check_ids("allowed_token_ids", raw.allowed_token_ids)
        check_count("logit_bias", raw.logit_bias, MAX_BIASES)
        self.check_ids("logit_bias", raw.logit_bias)

    def _max_tokens(self, raw: GenerateRequest, prompt_tokens: int, cap: int) -> int:
        """Takes the least of the context's room, the request's limit or its default, and `cap`."""
        most = self.lengths.fit_reply(raw, prompt_tokens)
        if (usual := self.defaults.max_tokens) and not raw.HasField("max_tokens"):
            most = min(most, max(usual, raw.min_tokens))
        most = min(most, cap or most)
        if raw.min_tokens > most:
            raise InvalidRequest(f"min_tokens is {raw.min_tokens}, but the reply can have {most}")
        return most

    def _check_prompt_logprobs(self, options: GenerateRequest, prompt_tokens: int) -> None:
        if options.HasField("prompt_logprobs"):
            size = prompt_tokens * options.n * token_bytes(options.prompt_logprobs)
            if size > self._limits.max_unread_bytes > 0:
                raise InvalidRequest(
                    f"the prompt's logprobs make {size} bytes, over --max-unread-bytes"
                )

    def _prompt(
        self, raw: GenerateRequest, rendered: Rendered | None, has_grammar: bool
    ) -> list[int]:
        to_truncate = raw.HasField("truncate_prompt_tokens")
        check_text = partial(self.lengths.check_prompt, to_truncate=to_truncate)
        if rendered:
            text, tools = rendered.text, rendered.tools
            binds_calls = raw.require_tool_call or (tools and (tools.required or tools.strict))
            if has_grammar or binds_calls or raw.HasField("thinking_token_budget"):
                text += self.chats.format.lead_in(text)
            check_text(unescaped(text))
            prompt = self.chats.encoder.encode(text)
        elif raw.text:
            check_text(raw.text)
            prompt = self.tokenizer.encode(raw.text)
        else:
            prompt = list(raw.token_ids.ids)
        if not prompt:
            raise InvalidRequest("the prompt is empty; give text, chat or token_ids")
        self.check_ids("the prompt", prompt)
        return self.lengths.truncate(raw, prompt)
