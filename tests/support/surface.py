"""The names that the user docs show, as {area: {owner: [names]}}.

At a release, store the new list with `python -m tests.support.surface`.
"""

import inspect
import json
import re
import tempfile
import tomllib
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from enum import Enum
from importlib import import_module
from pathlib import Path
from typing import is_typeddict

import grpc
import httpx
import typer.main
import yaml
from google.protobuf.descriptor_pb2 import FieldDescriptorProto, FileDescriptorProto
from google.protobuf.descriptor_pool import DescriptorPool
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from prometheus_client.parser import text_string_to_metric_families

from paceline.cluster.planning.settings import ENGINE_FIELDS
from paceline.cluster.planning.vllm.table import SHORT
from paceline.cluster.planning.vllm.translation import ACCEPTED, flag_of
from paceline.proto import inference_pb2, inference_pb2_grpc
from tests.checkpoints import write_checkpoint
from tests.support.clusters import running_cluster

ROOT = Path(__file__).parents[2]
RELEASED = ROOT / "tests/e2e/released_surface.yaml"
_HEADER = "# What the user docs show. Written by tests/support/surface.py; no name may go.\n"
_FOR_CONTRIBUTORS = "architecture.md", "contributing.md"
# The docs send their readers to these for the whole list.
_REFERENCES = "proto/inference.proto", "deploy/helm/paceline/values.yaml"
_MODULES = (
    *("paceline", "paceline.inputs", "paceline.logprobs", "paceline.outputs"),
    *("paceline.sampling_params", "paceline.cluster.client"),
)
_PROTOCOLS = "__init__", "__enter__", "__exit__", "__aenter__", "__aexit__"
_KEY = "the-admin-key"
_CHAT = {"model": "tiny", "messages": [{"role": "user", "content": "Hi"}]}
# A reply's fields depend on how it ends, and a sampled one sometimes ends before its limit.
_GREEDY = {"temperature": 0}
# The least that each route takes.
_BODIES = {
    "/v1/chat/completions": _CHAT | _GREEDY | {"max_tokens": 1},
    "/v1/completions": _GREEDY | {"prompt": "Hi", "max_tokens": 1},
    "/v1/responses": _GREEDY | {"input": "Hi", "max_output_tokens": 16},
    "/v1/messages": _CHAT | _GREEDY | {"max_tokens": 1},
    "/v1/messages/count_tokens": _CHAT,
    "/v1/verify": {"prompt": "Hi", "max_tokens": 1, "seed": 1, "token_ids": [5]},
    "/v1/audio/speech": {"input": "Hi"},
    "/tokenize": {"prompt": "Hi"},
    "/detokenize": {"tokens": [5]},
    "/update_weights_from_disk": {"model_path": "/nowhere"},
    "/collective_rpc": {"method": "reload_weights", "kwargs": {"weights_path": "/nowhere"}},
}
_RELOADS = "/update_weights_from_disk", "/collective_rpc"


def commands():
    """Returns each command's flags, with the variables that set them and their choices."""
    script = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]["paceline"]
    top = typer.main.get_command(import_module(script.partition(":")[0]).app)

    def names(parameter):
        flag, variables = parameter.opts[0], parameter.envvar or []
        if not flag.startswith("-"):
            return  # Nobody types an argument's name.
        yield from (*parameter.opts, *parameter.secondary_opts)
        for variable in [variables] if isinstance(variables, str) else variables:
            yield f"{flag}=${variable}"
        if isinstance(parameter.default, Enum):
            yield from (f"{flag}={choice.value}" for choice in type(parameter.default))

    found = {
        command: [name for parameter in each.params for name in names(parameter)]
        for command, each in {"paceline": top, **top.commands}.items()
    }
    vllms = [*map(flag_of, sorted(ACCEPTED)), *(f"-{each}" for each in SHORT)]
    found["serve"] += [flag for flag in vllms if flag not in found["serve"]]
    return found | {"LLM": list(map(flag_of, ENGINE_FIELDS))}


def routes(http, paths):
    """Returns the methods of each path. Its refusal of another method lists them."""
    answers = {path: http.delete(path) for path in paths}
    return {
        path: sorted(set(re.findall(r"\w+", answer.headers["allow"])) - {"HEAD"})
        for path, answer in answers.items()
        if answer.status_code == 405
    }


def request_fields(http, candidates):
    """Returns those of each route's `candidates` that it reads, and so refuses a wrong type in."""

    def reads(path, field):
        # An unknown model and an unknown field keep every route from running the request.
        body = _BODIES[path] | {"model": "absent", "no_field": 1, field: [[[1]]]}
        cause = http.post(path, json=body).json()["error"]["message"]
        return re.match(rf"{field}(\.\S+)? is not valid", cause)

    return {
        path: [each for each in names if reads(path, each)] for path, names in candidates.items()
    }


def reply_fields(http):
    """Returns the keys, at any depth, of each route's simplest reply."""

    def keys(value):
        if isinstance(value, dict):
            return set(value) | keys(list(value.values()))
        return set().union(*map(keys, value)) if isinstance(value, list) else set()

    posted = [path for path in _BODIES if path not in (*_RELOADS, "/v1/audio/speech")]
    got = "/version", "/v1/models", "/tokenizer_info", "/is_paused", "/get_weight_version"
    answers = {path: http.post(path, json=_BODIES[path]) for path in posted}
    answers |= {path: http.get(path) for path in got}
    return {path: sorted(keys(each.raise_for_status().json())) for path, each in answers.items()}


def services(channel):
    """Returns the methods that reflection names and that the server implements."""
    database = ProtoReflectionDescriptorDatabase(channel)

    def is_implemented(method):
        start = channel.stream_stream(f"/{method.containing_service.full_name}/{method.name}")
        call = start(iter([b""]), timeout=60)
        try:
            next(call, None)
        except grpc.RpcError as error:
            return error.code() != grpc.StatusCode.UNIMPLEMENTED
        call.cancel()
        return True

    def describe(method):
        takes = ("stream." if method.client_streaming else "") + method.input_type.name
        gives = ("stream." if method.server_streaming else "") + method.output_type.name
        return f"{method.name}({takes})->{gives}"

    pool = DescriptorPool(database)
    return {
        name: list(map(describe, filter(is_implemented, pool.FindServiceByName(name).methods)))
        for name in database.get_services()
    }


def messages():
    def describe(field, message):
        kind = field.type_name.removeprefix(".paceline.v1.") or (
            FieldDescriptorProto.Type.Name(field.type).removeprefix("TYPE_").lower()
        )
        if field.label == field.LABEL_REPEATED:
            kind = f"{kind}:repeated"
        elif field.proto3_optional:
            kind = f"{kind}:optional"
        elif field.HasField("oneof_index"):
            kind = f"{kind}:oneof({message.oneof_decl[field.oneof_index].name})"
        return f"{field.name}={field.number}:{kind}"

    def walk(prefix, kinds, enums):
        for enum in enums:
            yield prefix + enum.name, [f"{value.name}={value.number}" for value in enum.value]
        for kind in kinds:
            yield prefix + kind.name, [describe(field, kind) for field in kind.field]
            yield from walk(f"{prefix}{kind.name}.", kind.nested_type, kind.enum_type)

    file = FileDescriptorProto.FromString(inference_pb2.DESCRIPTOR.serialized_pb)
    return dict(walk("", file.message_type, file.enum_type))


def metrics(http):
    """Returns each metric's type, then its labels."""
    return {
        family.name: [family.type, *sorted({name for s in family.samples for name in s.labels})]
        for family in text_string_to_metric_families(http.get("/metrics").text)
    }


def chart_values():
    """The schema refuses any value that it does not name."""
    chart = ROOT / "deploy/helm/paceline"
    schema = json.loads((chart / "values.schema.json").read_text())
    found = defaultdict(list, presets=sorted(each.stem for each in chart.glob("presets/*.yaml")))

    def walk(path, node):
        if "$ref" in node:
            node = schema["definitions"][node["$ref"].rpartition("/")[2]]
        for name, inner in node.get("properties", {}).items():
            found[path].append(name)
            walk(f"{path}.{name}", inner)

    walk("values", schema)
    return dict(found)


def python_names():
    """Returns the public modules' names. An argument that can go by position has that, from 0."""

    def arguments(method):
        _self, *parameters = inspect.signature(method).parameters.values()
        return [
            f"{each.name}@{index}" if each.kind is each.POSITIONAL_OR_KEYWORD else each.name
            for index, each in enumerate(parameters)
            if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        ]

    def describe(name, value):
        if is_typeddict(value):
            yield name, list(value.__annotations__)
        elif is_dataclass(value):
            yield name, [each.name for each in fields(value)]
        elif inspect.isclass(value) and not issubclass(value, Enum):
            for each, method in inspect.getmembers(value, inspect.isfunction):
                if each in _PROTOCOLS or not each.startswith("_"):
                    yield f"{name}.{each}", arguments(method)

    file = inference_pb2.DESCRIPTOR
    values = (value.name for enum in file.enum_types_by_name.values() for value in enum.values)
    generated = *file.message_types_by_name, *file.enum_types_by_name, *values
    found = {
        inference_pb2.__name__: [name for name in generated if hasattr(inference_pb2, name)],
        inference_pb2_grpc.__name__: [name for name in dir(inference_pb2_grpc) if "Stub" in name],
    }
    for module in map(import_module, _MODULES):
        names = [name for name in (*module.__all__, "__version__") if hasattr(module, name)]
        found[module.__name__] = names
        for name in names:
            found.update(describe(name, getattr(module, name)))
    return found


def read_released():
    return yaml.safe_load(RELEASED.read_text())


@contextmanager
def serving(model):
    """Yields a cluster that has every route, and an HTTP client that may call them all."""
    flags = {"enable_training_routes": True, "admin_key": _KEY, "served_model_name": "tiny"}
    with running_cluster(model, ranks=1, **flags) as cluster:
        key = {"authorization": f"Bearer {_KEY}"}
        with httpx.Client(base_url=cluster.url, headers=key, trust_env=False, timeout=60) as http:
            yield cluster, http


def read_surface(cluster, http, paths, fields_by_path):
    """A server lists neither its routes nor their fields, so it is asked about those given."""
    with grpc.insecure_channel(cluster.address) as channel:
        return {
            "commands": commands(),
            "routes": routes(http, paths),
            "request fields": request_fields(http, fields_by_path),
            "reply fields": reply_fields(http),
            "services": services(channel),
            "messages": messages(),
            "metrics": metrics(http),
            "chart": chart_values(),
            "python": python_names(),
        }


class Docs:
    """Says which names the user docs show as code."""

    def __init__(self, root):
        pages = [root / "README.md", *sorted(root.glob("docs/*.md"))]
        text = "\n".join(page.read_text() for page in pages if page.name not in _FOR_CONTRIBUTORS)
        code = "\n".join(re.findall(r"```.*?```|`[^`]+`", text, re.DOTALL))
        self.paths = sorted(set(re.findall(r"(?:(?<![\w./])|(?<=:8000))(?:/\w+)+", code)))
        self.fields = sorted(set(re.findall(r"(?<![\w-])[a-z]\w*(?![\w-])", code)))
        self._flags = set(re.findall(r"(?<![\w-])--?\w[\w-]*", code))
        code += "".join((root / name).read_text() for name in _REFERENCES)
        self._words = set(re.findall(r"\w+", code)) | set(re.findall(r"\w[\w:-]*", code))

    def shown_of(self, surface):
        """Returns the surface without the names that no doc shows."""
        shown = {}
        for area, owners in surface.items():
            shown[area] = {
                owner: [name for name in names if self._shows_name(area, owner, name)]
                for owner, names in owners.items()
                if self._shows_owner(area, owner)
            }
        return shown

    def _shows_owner(self, area, owner):
        if area == "metrics":
            return owner in self._words or f"{owner}_total" in self._words
        if area == "python":
            return all(part in self._words or part in _PROTOCOLS for part in owner.split("."))
        return True

    def _shows_name(self, area, owner, name):
        if area == "commands":
            flag, _, value = name.partition("=")
            # The docs say that each of serve's flags has such a variable.
            is_usual = owner == "serve" and value.startswith("$PACELINE_")
            return flag in self._flags and (
                not value or is_usual or value.strip("$") in self._words
            )
        if area in ("reply fields", "chart") or (area == "python" and "_pb2" not in owner):
            return name.partition("@")[0] in self._words
        return True  # The docs show the rest by naming its owner.


def read_documented(docs):
    with tempfile.TemporaryDirectory() as folder:
        model = write_checkpoint("granitemoe", Path(folder))
        with serving(model) as (cluster, http):
            fields_by_path = dict.fromkeys(_BODIES, docs.fields)
            return docs.shown_of(read_surface(cluster, http, docs.paths, fields_by_path))


if __name__ == "__main__":
    surface = read_documented(Docs(ROOT))
    text = yaml.safe_dump(surface, default_flow_style=None, sort_keys=False, width=76)
    RELEASED.write_text(_HEADER + text)
