"""Requests as users of Triton's own clients, or of curl, make them."""

import base64
import io
import json
import urllib.error
import urllib.request

import numpy as np
import tritonclient.grpc
import tritonclient.http
from PIL import Image
from tritonclient.utils import np_to_triton_dtype


def _column(values):
    if isinstance(values[0], str | bytes):
        return np.array([[v.encode() if isinstance(v, str) else v] for v in values], dtype=object)
    return np.array(values, dtype=np.float32 if isinstance(values[0], float) else np.int64)[:, None]


def make_inputs(module, columns):
    inputs = []
    for name, values in columns.items():
        column = _column(values)
        inputs.append(module.InferInput(name, list(column.shape), np_to_triton_dtype(column.dtype)))
        inputs[-1].set_data_from_numpy(column)
    return inputs


def infer(server, protocol, model="sd", **columns):
    """Each keyword holds a value for each row. Returns a (file, info) for each row."""
    module = {"http": tritonclient.http, "grpc": tritonclient.grpc}[protocol]
    with module.InferenceServerClient(server.url(protocol).partition("//")[2]) as client:
        answer = client.infer(model, make_inputs(module, columns))
    return list(zip(answer.as_numpy("image")[:, 0], map(json.loads, answer.as_numpy("info")[:, 0]), strict=True))


def post_json(server, model="sd", **values):
    """One row, as plain JSON. Returns the status and the body."""
    datatypes = {str: "BYTES", int: "INT64", float: "FP32"}
    inputs = [{"name": k, "shape": [1, 1], "datatype": datatypes[type(v)], "data": [v]} for k, v in values.items()]
    return post(server, model, {"inputs": inputs})


def post(server, model, body):
    request = urllib.request.Request(f"{server.url('http')}/v2/models/{model}/infer", json.dumps(body).encode())
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return response.status, json.load(response)
    except urllib.error.HTTPError as error:
        return error.code, json.load(error)


def outputs_of(body):
    return {output["name"]: output["data"][0] for output in body["outputs"]}


def open_base64(text):
    return Image.open(io.BytesIO(base64.b64decode(text, validate=True)))


def statistics(server, model):
    with tritonclient.grpc.InferenceServerClient(server.address("gRPC")) as client:
        return client.get_inference_statistics(model).model_stats[0]
