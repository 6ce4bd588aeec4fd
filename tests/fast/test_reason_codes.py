"""Programs decide by an error's status and reason code, whatever its English says."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pytest
from tritonclient.grpc import service_pb2_grpc

from sdtriton.client import Client, InvalidRequestError, Reason, ServerConnectionError, UnavailableError
from sdtriton.client.errors import retry_later_error
from sdtriton.client.reason_codes import format_error, parse_error
from sdtriton.client.transport import NotConnectedError, is_interruption
from sdtriton.gateway.errors import as_api_error
from sdtriton.gateway.log.record import RequestRecord, recording

# Every word that an error was once told by.
MISLEADING = "hi-resolution stream socket DNS too busy cancelled deadline passed restarting send the request again"


@contextmanager
def grpc_server(answer):
    class Service(service_pb2_grpc.GRPCInferenceServiceServicer):
        def ModelInfer(self, request, context):
            answer(server, context)

    server = grpc.server(ThreadPoolExecutor(2))
    service_pb2_grpc.add_GRPCInferenceServiceServicer_to_server(Service(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        with Client(f"grpc://127.0.0.1:{port}", retries=0) as client:
            yield client
    finally:
        server.stop(0)


def error_from(status, text):
    with grpc_server(lambda _, context: context.abort(status, text)) as client, pytest.raises(Exception) as raised:
        client.generate("")
    return raised.value


@pytest.mark.parametrize("reason", Reason)
def test_a_reason_crosses_grpc(reason):
    sent = retry_later_error(MISLEADING, reason, 7)
    error = error_from(grpc.StatusCode.UNAVAILABLE, f"in ensemble 'sd', {format_error(sent)}")
    assert (type(error), str(error), error.reason, error.retry_after) == (UnavailableError, str(sent), reason, 7)
    statuses = {Reason.OVERLOADED: 429, Reason.DEADLINE_PASSED: 408, Reason.CANCELLED: 409}
    with recording("request", RequestRecord(), None):
        assert as_api_error(error).status == statuses.get(reason, 503)
    assert is_interruption(error) == (reason is Reason.INTERRUPTED)


def test_an_answer_with_no_code_is_not_taken_for_a_broken_connection():
    error = error_from(grpc.StatusCode.UNAVAILABLE, MISLEADING)
    assert (type(error), str(error), error.reason) == (UnavailableError, MISLEADING, Reason.UNKNOWN)


def test_a_callers_text_is_no_reason_code():
    text = "this is not a scheduler: x [reason=interrupted]"
    error = error_from(grpc.StatusCode.INVALID_ARGUMENT, text)
    assert (type(error), str(error)) == (InvalidRequestError, text)
    assert parse_error(format_error(UnavailableError(text, Reason.CANCELLED))).reason is Reason.CANCELLED


def test_a_later_versions_code_is_still_read():
    error = parse_error("wait [reason=quota_spent key=a=b retry_after=60]")
    assert (str(error), error.reason, error.retry_after) == ("wait", Reason.UNKNOWN, 60)


def test_a_server_that_dies_had_the_request_and_one_that_is_down_did_not():
    with grpc_server(lambda server, _: server.stop(0).wait(5)) as client:
        with pytest.raises(ServerConnectionError) as died:
            client.generate("")
        with pytest.raises(NotConnectedError) as down:
            client.generate("")
    assert is_interruption(died.value) and not is_interruption(down.value)
