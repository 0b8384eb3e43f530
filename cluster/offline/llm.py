"""Gives one script a model: a cluster with no port, behind vLLM's `LLM`."""

import os
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from datetime import date
from functools import partial
from itertools import count
from typing import Any, Self, TypeVar

from tqdm.auto import tqdm

from paceline.cluster.cli.batch.repeatability import servers_date
from paceline.cluster.cli.startup import own_cluster
from paceline.cluster.client import PacelineError
from paceline.cluster.offline.call import Call
from paceline.cluster.offline.outputs import RequestOutput
from paceline.cluster.offline.prompts import (
    Messages,
    Prompt,
    Tokenization,
    as_conversations,
    as_prompts,
    chat_request,
    completion_request,
)
from paceline.cluster.offline.sampling_params import SamplingParams
from paceline.cluster.planning.fitting import plan_launches
from paceline.cluster.planning.vllm.translation import settings_from
from paceline.proto.inference_pb2 import GenerateRequest
from paceline.router.request import fresh_seeds

T = TypeVar("T")
_Params = SamplingParams | Sequence[SamplingParams] | None
_Bar = bool | Callable[..., Any]

_USUAL_FLAGS = {"log_level": "warning"}


class Unfinished(PacelineError):
    """A call failed part of the way. `finished` has the results so far, by their prompts' index."""

    def __init__(self, cause: PacelineError, finished: dict[int, RequestOutput]) -> None:
        super().__init__(cause.code, str(cause))
        self.finished = finished


class LLM:
    """Runs a model in processes that end when it does.

    `flags` are `paceline serve`'s, or vLLM's.
    """

    def __init__(self, model: str | os.PathLike[str], **flags: Any) -> None:
        model = os.fspath(model)
        settings = settings_from(model, _USUAL_FLAGS | flags)
        router, *_ = launches = plan_launches(model, settings)
        for launch in launches:  # To vLLM's LLM, an overridden max_new_tokens is only a default.
            launch.model.most_reply_tokens = 0
        self._held, self._owner = ExitStack(), os.getpid()
        self._cluster = self._held.enter_context(own_cluster(launches, settings))
        self._folder, self._seeds = router.model.folder, fresh_seeds(router.model)
        self._finalizer = weakref.finalize(self, _release, self._held, self._owner)
        self._numbers, self._pinned_date = count(), servers_date(router.model)

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        sampling_params: _Params = None,
        *,
        use_tqdm: _Bar = True,
        priority: int | Sequence[int] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        **unsupported: Any,
    ) -> list[RequestOutput]:
        """Continues each prompt. The results are in their order."""
        _refuse(unsupported)
        given, read = as_prompts(prompts), completion_request
        return self._run(given, read, sampling_params, priority, tokenization_kwargs, use_tqdm)

    def chat(
        self,
        messages: Messages | Iterable[Messages],
        sampling_params: _Params = None,
        use_tqdm: _Bar = True,
        *,
        priority: int | Sequence[int] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
        **unsupported: Any,
    ) -> list[RequestOutput]:
        """Answers one conversation, or each of a list, under one date however long it takes."""
        if unsupported.get("chat_template_content_format") in ("auto", "string"):
            del unsupported["chat_template_content_format"]
        _refuse(unsupported)
        read = partial(
            chat_request,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            tools=tools,
            chat_template_kwargs=chat_template_kwargs,
            template_date=self._pinned_date or date.today().isoformat(),
        )
        given = as_conversations(messages)
        return self._run(given, read, sampling_params, priority, tokenization_kwargs, use_tqdm)

    def get_default_sampling_params(self) -> SamplingParams:
        """Returns the checkpoint's defaults, which apply when no parameters are passed."""
        sampling, max_tokens = self._cluster.engine.validator.defaults
        length: dict[str, Any] = {"max_tokens": max_tokens} if max_tokens else {}
        return SamplingParams(**{**sampling, **length})

    def get_tokenizer(self) -> Any:
        """Returns transformers' tokenizer, as vLLM does, so that package must be installed."""
        from transformers import AutoTokenizer

        return AutoTokenizer.from_pretrained(self._folder)

    def close(self) -> None:
        if self._finalizer.detach():
            self._held.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run(
        self,
        prompts: list[T],
        read: Callable[[T], GenerateRequest],
        params: _Params,
        priority: int | Sequence[int] | None,
        tokenization_kwargs: Mapping[str, Any] | None,
        use_tqdm: _Bar,
    ) -> list[RequestOutput]:
        if not self._finalizer.alive:
            raise RuntimeError("this LLM has been closed")
        if os.getpid() != self._owner:
            raise RuntimeError("an LLM works only in the process that made it, and not in a fork")
        params = self.get_default_sampling_params() if params is None else params
        all_params = _for_each(params, len(prompts), "sampling_params")
        priorities = _for_each(priority or 0, len(prompts), "priority")
        tokenization = Tokenization.read(tokenization_kwargs)
        call = Call(self._cluster.engine, prompts, read, all_params, priorities, tokenization)
        checked = [call.check(at, next(self._numbers), self._seeds) for at in range(len(prompts))]
        make_bar = use_tqdm if callable(use_tqdm) else partial(tqdm, disable=not use_tqdm)
        results = self._cluster.thread.stream(call.results(checked, self._cluster.most_open))
        finished: dict[int, RequestOutput] = {}
        bar = make_bar(total=len(prompts), desc="Processed prompts", dynamic_ncols=True)
        try:
            with closing(results), closing(bar):
                for place, output in results:
                    finished[place] = output
                    bar.update(1)
        except PacelineError as error:
            raise Unfinished(error, finished) from None
        return [finished[place] for place in range(len(prompts))]


def _refuse(arguments: Mapping[str, Any]) -> None:
    if given := [name for name, value in arguments.items() if value is not None]:
        hint = "; give chat_template to LLM()" if "chat_template" in given else ""
        raise TypeError(f"not supported: {', '.join(given)}{hint}")


def _for_each(given: T | Sequence[T], prompts: int, name: str) -> Sequence[T]:
    if not isinstance(given, Sequence):
        return [given] * prompts
    if len(given) != prompts:
        raise ValueError(f"{name} has {len(given)} entries, for {prompts} prompts")
    return given


def _release(held: ExitStack, owner: int) -> None:
    if os.getpid() != owner:
        return  # a fork's copy
    if threading.current_thread() is threading.main_thread():
        held.close()
    else:  # the collector may be running on one of the threads that closing waits for
        threading.Thread(target=held.close, daemon=False).start()
