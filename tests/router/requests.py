from paceline.proto.wire_pb2 import PickParameters
from paceline.router.core.request import Request


def make_request(prompt, stop_ids=(), **options):
    return Request(
        prompt, PickParameters(options=options, prompt_length=len(prompt)), frozenset(stop_ids)
    )
