"""Gives one script a model: a cluster with no port, behind vLLM's `LLM`."""

import asyncio
import json
import os
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, closing
from datetime import date
from functools import partial
from itertools import count
from queue import SimpleQueue
from typing import Any, NamedTuple, Self, TypeVar

import grpc
from anyio.from_thread import start_blocking_portal
from tqdm.auto import tqdm

from paceline.cluster.cli.batch.repeatability import servers_date
from paceline.cluster.cli.startup import own_cluster
from paceline.cluster.client import CHANNEL_OPTIONS, PacelineError, Patience
from paceline.cluster.offline.outputs import Job, RequestOutput
from paceline.cluster.offline.prompts import (
    Messages,
    Prompt,
    Tokenization,
    as_conversations,
    as_prompts,
    chat_request,
    completion_request,
    given_text,
)
from paceline.cluster.offline.sampling_params import SamplingParams, request_of
from paceline.cluster.planning.fitting import plan_launches
from paceline.cluster.planning.vllm.translation import settings_from
from paceline.proto.inference_pb2 import GenerateRequest, GenerateResponse
from paceline.proto.inference_pb2_grpc import InferenceStub
from paceline.router.errors import InvalidRequest
from paceline.router.frontend.input.validation import Validator
from paceline.router.frontend.parsing import set_field
from paceline.router.request import fresh_seeds
from paceline.router.updates import Times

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
        with ExitStack() as stack:
            self._cluster = stack.enter_context(own_cluster(launches, settings))
            serving, self._folder = self._cluster.serving, router.model.folder
            # The router's own, so that a bad prompt is refused before any other is computed.
            self._validator = Validator(router.model, serving.limits)
            self._seeds = fresh_seeds(router.model)
            channel = grpc.insecure_channel(serving.grpc_address, CHANNEL_OPTIONS)
            self._stub = InferenceStub(stack.enter_context(channel))
            self._held = stack.pop_all()
        self._finalizer = weakref.finalize(self, _release, self._held, os.getpid())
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
        sampling, max_tokens = self._validator.defaults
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
        params = self.get_default_sampling_params() if params is None else params
        all_params = _for_each(params, len(prompts), "sampling_params")
        priorities = _for_each(priority or 0, len(prompts), "priority")
        tokenization, jobs = Tokenization.read(tokenization_kwargs), []
        for index, prompt in enumerate(prompts):
            try:
                request = read(prompt)
                set_field(request, "priority", priorities[index])
                jobs.append(self._job(request, given_text(prompt), all_params[index], tokenization))
            except (InvalidRequest, ValueError) as error:
                raise ValueError(f"prompt {index}: {error}") from None
        finished: dict[int, RequestOutput] = {}
        try:
            self._complete(jobs, finished, use_tqdm)
        except PacelineError as error:
            if error.code == grpc.StatusCode.INVALID_ARGUMENT:
                raise ValueError(str(error)) from None
            if error.code == grpc.StatusCode.UNAVAILABLE:
                self._cluster.raise_if_failed()
            raise Unfinished(error, finished) from None
        return [finished[index] for index in range(len(jobs))]

    def _job(
        self,
        request: GenerateRequest,
        text: str | None,
        params: SamplingParams,
        tokenization: Tokenization,
    ) -> Job:
        request.MergeFrom(request_of(params, self._validator.max_length))
        tokenization.apply(request, self._validator)
        # Unlike a server, vLLM's LLM lets a reply that cannot fit run to the context's end.
        request.clamp_max_tokens = True
        checked = self._validator.validate(
            request, 0 if request.HasField("seed") else next(self._seeds)
        )
        # The seed is drawn here, as the order of arrival may vary.
        request.seed, request.max_tokens = checked.options.seed, checked.options.max_tokens
        prompt, tokenizer = list(checked.prompt), self._validator.tokenizer
        return Job(next(self._numbers), request, prompt, text, tokenizer, params.detokenize)

    def _complete(
        self, jobs: list[Job], finished: dict[int, RequestOutput], use_tqdm: _Bar
    ) -> None:
        make_bar = use_tqdm if callable(use_tqdm) else partial(tqdm, disable=not use_tqdm)
        ended = _answers(self._stub, [job.request for job in jobs], self._cluster.most_open)
        bar = make_bar(total=len(jobs), desc="Processed prompts", dynamic_ncols=True)
        with closing(ended), closing(bar):
            for index, response, times in ended:
                finished[index] = jobs[index].output(response, times)
                bar.update(1)


class _Answer(NamedTuple):
    place: int  # of its request
    response: GenerateResponse
    times: Times


def _answers(
    stub: InferenceStub, requests: Sequence[GenerateRequest], most_open: int
) -> Generator[_Answer]:
    """Yields the answers as they end. Closing the generator cancels the rest.

    The requests are sent from a thread, as the caller's may be running an event loop already.
    """
    unsent, patience = enumerate(requests), Patience()
    ended = SimpleQueue[_Answer | Exception]()

    async def keep_sending() -> None:
        try:
            for place, request in unsent:
                call = await patience.until_answered(partial(_call, stub, request), _retry_after)
                if call.code() != grpc.StatusCode.OK:
                    raise PacelineError(call.code(), f"prompt {place}: {call.details()}")
                times = Times(**json.loads(_trailers(call)["x-times"]))
                ended.put(_Answer(place, call.result(), times))
        except Exception as error:
            ended.put(error)

    async def send_all() -> None:
        await asyncio.gather(*(keep_sending() for _ in range(min(most_open, len(requests)))))

    with start_blocking_portal() as portal:
        portal.start_task_soon(send_all)
        for _ in requests:
            if isinstance(answer := ended.get(), Exception):
                raise answer
            yield answer


async def _call(stub: InferenceStub, request: GenerateRequest) -> Any:
    """Returns gRPC's call once it has ended, whether well or not."""
    call, ended = stub.Generate.future(request), Future[Any]()
    ended.set_running_or_notify_cancel()  # From here on, only the call itself can end it.
    call.add_done_callback(ended.set_result)
    try:
        return await asyncio.wrap_future(ended)
    finally:
        call.cancel()


def _retry_after(call: Any) -> float | None:
    """The router may be busy even for a private cluster, as other threads fill its queue too."""
    seconds = _trailers(call).get("retry-after")
    return None if seconds is None else float(seconds)


def _trailers(call: Any) -> dict[str, str]:
    return dict(call.trailing_metadata() or ())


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
