"""`sd_stream`, as users of curl and of Triton's gRPC client read it."""

import json
import queue
from contextlib import contextmanager

import tritonclient.grpc

from .load import open_url
from .stock import make_inputs


@contextmanager
def sse_events(server, **values):
    with open_url(f"{server.url('http')}/v2/models/sd_stream/generate_stream", values) as response:
        assert response.headers.get_content_type() == "text/event-stream"
        yield (json.loads(line.removeprefix(b"data: ")) for line in response if line.strip())


@contextmanager
def grpc_events(server, **values):
    def events():
        while True:
            result, error = answers.get(timeout=120)
            if error:
                yield {"error": error.message()}
                return
            event = {
                output.name: result.as_numpy(output.name)[0, 0].decode() for output in result.get_response().outputs
            }
            yield event
            if "image" in event:
                return

    answers = queue.SimpleQueue()
    with tritonclient.grpc.InferenceServerClient(server.address("gRPC")) as triton:
        triton.start_stream(lambda result, error: answers.put((result, error)))
        triton.async_stream_infer("sd_stream", make_inputs(tritonclient.grpc, {k: [v] for k, v in values.items()}))
        try:
            yield events()
        finally:
            triton.stop_stream(cancel_requests=True)
