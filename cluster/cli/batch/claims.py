"""A batch's results, joined with its requests, as bodies for /v1/verify: one for each choice."""

import json
import sqlite3
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, NamedTuple

from pydantic import BaseModel, ValidationError

from paceline.cluster.cli.batch.files import Input
from paceline.cluster.cli.batch.lines import (
    COMPLETE,
    SAMPLED_ROUTES,
    TURN_ROUTES,
    Line,
    encoded,
    parts_of,
    read_lines,
)
from paceline.cluster.cli.batch.repeatability import dated, needs_date, prompts_of
from paceline.router.request import choice_seed


class CommittedRows(StrEnum):
    VERIFIED = "verified"
    FAILED = "failed"
    REFUSED = "refused"
    SKIPPED = "skipped"


class Finding(NamedTuple):
    verdict: CommittedRows
    detail: str


@dataclass(frozen=True)
class Claim:
    """That the model made one reply. It has a `finding` if there is no need to ask a server."""

    label: str
    body: bytes = b""
    finding: Finding | None = None
    if_false: Finding | None = None  # in place of a failure that may not be the reply's fault
    dated_body: bytes = b""  # to try next, for a chat whose reply names no date


class _Choice(BaseModel):
    index: int = 0
    seed: int | None = None
    token_ids: list[int] | None = None


class _Reply(_Choice):
    """On Responses and Messages, it is its own only choice."""

    system_fingerprint: str = ""
    template_date: str = ""
    choices: list[_Choice] | None = None


class _Response(BaseModel):
    body: _Reply | None


class _Error(BaseModel):
    message: str


class _Result(BaseModel):
    id: str
    custom_id: Any
    response: _Response | None
    error: _Error | None = None


class _Counts(BaseModel):
    """Of a request, read as leniently as the server read them."""

    n: int | None = None
    seed: int | None = None
    prompt_seeds: list[int] | None = None


class _Settled(Exception):
    def __init__(self, verdict: CommittedRows, detail: str) -> None:
        self.finding = Finding(verdict, detail)


def is_result(text: str) -> bool:
    return _read_result(text) is not None


class Requests:
    """Indexed on disk, as the results may have been sorted, filtered or joined."""

    def __init__(self, file: Input) -> None:
        self.name, self._index = file.name, sqlite3.connect("")
        self._index.row_factory = sqlite3.Row
        self._index.executescript(
            "CREATE TABLE lines (number INTEGER PRIMARY KEY, id, digest, name, request, found);"
            "CREATE INDEX by_digest ON lines (digest); CREATE INDEX by_name ON lines (name);"
        )
        for line in read_lines(file.lines(), ""):
            name, request = json.dumps(line.custom_id), json.dumps([line.url, line.body])
            row = line.number, line.id, parts_of(line.id).digest, name, request
            self._index.execute("INSERT INTO lines VALUES (?, ?, ?, ?, ?, FALSE)", row)

    def find(self, result: _Result) -> Line | None:
        """By its id, or by its `custom_id` if the file has been rewritten and that is clear."""
        name, digest = json.dumps(result.custom_id), parts_of(result.id).digest
        row = self._one(
            "SELECT * FROM lines WHERE digest = ? AND ? IN (name, 'null')", digest, name
        )
        row = row or self._one("SELECT * FROM lines WHERE name = ? GROUP BY request LIMIT 2", name)
        if row is None:
            return None
        self._index.execute("UPDATE lines SET found = TRUE WHERE number = ?", [row["number"]])
        url, body = json.loads(row["request"])
        return Line(row["id"], row["number"], result.custom_id, url, body)

    def count_unanswered(self) -> int:
        (count,) = self._index.execute("SELECT count(*) FROM lines WHERE NOT found").fetchone()
        return int(count)

    def close(self) -> None:
        self._index.close()

    def _one(self, query: str, *values: str) -> sqlite3.Row | None:
        rows = self._index.execute(query, values).fetchall()
        return rows[0] if len(rows) == 1 else None


def batch_claims(results: Input, requests: Requests, made_on: str) -> Iterator[Claim]:
    """`made_on` is the likely day of the replies that name none."""
    for number, text in results.lines():
        label = f"line {number}"
        try:
            if (result := _read_result(text)) is None:
                raise _Settled(
                    CommittedRows.REFUSED, "it is not a whole line of run-batch's output"
                )
            label += f" ({json.dumps(result.custom_id):.80})"
            request, reply = _pair(result, requests)
            claims = list(_claims(label, request, reply, made_on))
        except _Settled as settled:
            yield Claim(label, finding=settled.finding)
            continue
        if parts_of(request.id).digest != parts_of(result.id).digest:
            cause = (
                f"line {request.number} of {requests.name} does not give these tokens, and has "
                "been changed or moved since the batch ran; give the file that run-batch read"
            )
            claims = [
                replace(each, if_false=Finding(CommittedRows.REFUSED, cause)) for each in claims
            ]
        yield from claims


def _read_result(text: str) -> _Result | None:
    try:
        return _Result.model_validate(json.loads(text))
    except (ValueError, RecursionError):
        return None


def _pair(result: _Result, requests: Requests) -> tuple[Line, _Reply]:
    request = requests.find(result)
    if result.error or not (result.response and result.response.body):
        cause = " ".join(result.error.message.split()) if result.error else "no reply"
        raise _Settled(CommittedRows.SKIPPED, f"it is an error: {cause:.200}")
    if request is None or not request.url:
        raise _Settled(CommittedRows.REFUSED, f"{requests.name} does not have its request")
    if request.url not in SAMPLED_ROUTES or request.body.get("max_tokens") == 0:
        raise _Settled(CommittedRows.SKIPPED, "its request generates no tokens")
    return request, result.response.body


def _claims(label: str, request: Line, reply: _Reply, made_on: str) -> Iterator[Claim]:
    try:
        asked = _Counts.model_validate(request.body)
    except ValidationError:
        raise _Settled(CommittedRows.REFUSED, "its request's n or seed is not a number") from None
    n, choices = asked.n or 1, [reply] if reply.choices is None else reply.choices
    prompts = prompts_of(request.body) if request.url == COMPLETE else [None]
    if len(choices) != len(prompts) * n or any(each.index != at for at, each in enumerate(choices)):
        cause = f"its request asks for choices 0 to {len(prompts) * n - 1}, and it has others"
        raise _Settled(CommittedRows.REFUSED, cause)
    if any(each.token_ids is None for each in choices):
        cause = 'it has no token_ids; run the batch with "return_token_ids": true in each body'
        raise _Settled(CommittedRows.REFUSED, cause)
    if reply.template_date:
        dated(request, reply.template_date)
    for choice in choices:
        at, index = divmod(choice.index, n)
        name = f"{label}, choice {choice.index}" if len(choices) > 1 else label
        given = dict(enumerate(asked.prompt_seeds or ())).get(at, asked.seed)
        if (seed := _seed(reply, choice, index, given)) is None:
            yield Claim(
                name, finding=Finding(CommittedRows.FAILED, "its seed is not its request's")
            )
            continue
        own: dict[str, Any] = {"seed": seed, "token_ids": choice.token_ids}
        own["system_fingerprint"] = reply.system_fingerprint
        line = replace(request, body=_of_one_reply(request, prompts[at]) | own)
        claim = Claim(name, encoded(line.body))
        if needs_date(line):
            claim = replace(claim, dated_body=encoded(dated(line, made_on).body))
        yield claim


def _of_one_reply(request: Line, prompt: Any) -> dict[str, Any]:
    """The fingerprint says which model is meant, whatever name it is served under."""
    dropped = "model", "n", "best_of", "prompt_seeds"
    body = {name: value for name, value in request.body.items() if name not in dropped}
    if request.url in TURN_ROUTES:
        return body | {"api": request.url.removeprefix("/v1/")}
    return body if prompt is None else body | {"prompt": prompt}


def _seed(reply: _Reply, choice: _Choice, index: int, given: int | None) -> int | None:
    """None unless it follows from any that the request has `given`."""
    if choice.seed is not None:
        return choice.seed if given is None or choice.seed == choice_seed(given, index) else None
    # In 0.2.0 a choice names no seed, and has the reply's plus its index.
    if reply.seed is None or given not in (None, reply.seed):
        return None
    return (reply.seed + index + 2**63) % 2**64 - 2**63
