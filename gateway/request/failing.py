"""Ends a request in an error, in the way that is left after what its client has had."""

from aiohttp import web

from ..errors import Refusal
from ..observe.record import outcome_of_refusal
from ..server.connection import Written
from ..server.refusals import as_last_answer
from ..stream.writer import Writer
from .state import Request

_KEPT_ALIVE, _CLOSED = Written(True), Written(False)


def written(writer: Writer) -> web.StreamResponse:
    return _KEPT_ALIVE if writer.keep_alive else _CLOSED


def fail(request: Request, refusal: Refusal) -> web.StreamResponse:
    writer, dialect = request.writer, request.route.dialect
    writer.drop_held()
    if (error := request.error) and error.fits(writer):  # No other replica has done better.
        error.send_to(writer)
        request.replica = error.replica
        request.outcome = "engine_refused" if 400 <= writer.status < 500 else "engine_error"
        return written(writer)
    request.status, request.outcome = refusal.status, outcome_of_refusal(refusal)
    request.error_code = refusal.code
    if request.outcome == "broken" and request.failed_at:
        request.replica = request.failed_at.entry.id
    if not writer.status:
        return refusal.response(dialect, request.id)
    writer.break_off(dialect.error_event(refusal.error, refusal.status, writer.tail))
    return written(writer)


def give_up(request: Request, refusal: Refusal) -> None:
    """aiohttp sends no response for a handler that has been cancelled."""
    request.error, writer = None, request.writer
    fail(request, refusal)
    if not (writer.status or writer.transport.is_closing()):
        writer.transport.write(as_last_answer(refusal, request.route.dialect, request.id))
