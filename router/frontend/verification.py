"""Says whether this model made a reply."""

from paceline.proto.inference_pb2 import VerifyRequest, VerifyResponse
from paceline.router.errors import InvalidRequest
from paceline.router.frontend.engine import Engine
from paceline.router.frontend.output.checked_reply import CheckedReply
from paceline.router.frontend.output.generation import Generation
from paceline.router.request import Caller


async def verify(engine: Engine, caller: Caller, request: VerifyRequest) -> VerifyResponse:
    def check(generations: list[Generation]) -> None:
        if request.system_fingerprint not in ("", ours := generations[0].fingerprint):
            raise InvalidRequest(
                f"the reply has another system_fingerprint than this server's, {ours}, "
                "so its tokens need not be this model's",
                "system_fingerprint",
            )

    async with engine.serve(caller, request, check=check, whole=True) as (generation,):
        await generation.whole()
    (reply,) = generation.replies
    assert isinstance(reply, CheckedReply)
    return VerifyResponse(
        verified=reply.first_mismatch is None,
        first_mismatch=reply.first_mismatch,
        system_fingerprint=generation.fingerprint,
    )
