"""The names that users rely on, as {area: {owner: [names]}}.

At a release, serve any model and store the new list, after adding any new routes to it by hand:

python -m tests.support.surface GRPC_ADDRESS HTTP_URL
"""

import inspect
import json
import sys
import tomllib
from collections import defaultdict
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

from paceline.cluster import client
from paceline.proto import inference_pb2, inference_pb2_grpc

ROOT = Path(__file__).parents[2]
RELEASED = ROOT / "tests/e2e/released_surface.yaml"
_HEADER = "# What the last release offers. Written by tests/support/surface.py; no name may go.\n"


def commands():
    """Each flag with the variables that set it, and its choices."""
    script = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]["paceline"]
    top = typer.main.get_command(import_module(script.partition(":")[0]).app)

    def names(parameter):
        flag, variables = parameter.opts[0], parameter.envvar or []
        yield from (*parameter.opts, *parameter.secondary_opts)
        for variable in [variables] if isinstance(variables, str) else variables:
            yield f"{flag}=${variable}"
        if isinstance(parameter.default, Enum):
            yield from (f"{flag}={choice.value}" for choice in type(parameter.default))

    return {
        command: [name for parameter in each.params for name in names(parameter)]
        for command, each in {"paceline": top, **top.commands}.items()
    }


def routes(http, candidates):
    """Those of `candidates` that answer, since a server does not list its routes."""
    model = http.get("/v1/models").json()["data"][0]["id"]

    def answers(method, path):
        return http.request(method, path.format(model=model)).status_code not in (404, 405)

    return {
        method: [path for path in paths if answers(method, path)]
        for method, paths in candidates.items()
    }


def services(channel):
    """The methods that reflection names and that the server implements."""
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
        takes = "stream." * method.client_streaming + method.input_type.name
        gives = "stream." * method.server_streaming + method.output_type.name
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
    """Each one's type, then its labels."""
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
    """An argument that can go by position has its position, from 0."""

    def public(names):
        return [name for name in names if name.endswith("__") or not name.startswith("_")]

    def arguments(method):
        _self, *parameters = inspect.signature(method).parameters.values()
        return [
            f"{each.name}@{index}" if each.kind is each.POSITIONAL_OR_KEYWORD else each.name
            for index, each in enumerate(parameters)
            if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        ]

    def stub_names(module):
        generators_own = "_", "GRPC_", "first_version_is_lower"
        names = (name for name in dir(module) if not name.startswith(generators_own))
        return [name for name in names if not inspect.ismodule(getattr(module, name))]

    found = {each.__name__: stub_names(each) for each in (inference_pb2, inference_pb2_grpc)}
    found[client.__name__] = [
        name for name in (*client.__all__, "DEFAULT_ADDRESS") if hasattr(client, name)
    ]
    for name in found[client.__name__]:
        if is_typeddict(value := getattr(client, name)):
            found[name] = list(value.__annotations__)
        elif inspect.isclass(value):
            methods = dict(inspect.getmembers(value, inspect.isfunction))
            found |= {f"{name}.{each}": arguments(methods[each]) for each in public(methods)}
    return found


def read_released():
    return yaml.safe_load(RELEASED.read_text())


def read_surface(address, url):
    with (
        grpc.insecure_channel(address) as channel,
        httpx.Client(base_url=url, trust_env=False, timeout=60) as http,
    ):
        return {
            "commands": commands(),
            "routes": routes(http, read_released()["routes"]),
            "services": services(channel),
            "messages": messages(),
            "metrics": metrics(http),
            "chart": chart_values(),
            "python": python_names(),
        }


if __name__ == "__main__":
    surface = read_surface(*sys.argv[1:])
    text = yaml.safe_dump(surface, default_flow_style=None, sort_keys=False, width=76)
    RELEASED.write_text(_HEADER + text)
