from paceline.proto.wire_pb2 import SamplingParameters
from paceline.router.frontend.input.text_request import TextRequest


def make_request(prompt, stop_ids=(), **options):
    parameters = SamplingParameters(options=options, prompt_length=len(prompt))
    return TextRequest(prompt, parameters, stop_ids=frozenset(stop_ids))
