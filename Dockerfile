# One image exports and serves, since a TensorRT plan loads only in the very TensorRT that built it.
# Release 26.07 has TensorRT 11.1.0.106, as constraints.txt does. docs/deployment.md says how to move them together.
FROM nvcr.io/nvidia/tritonserver:26.07-py3

USER root
RUN apt-get update \
    && apt-get install --yes --no-install-recommends python3-venv \
    && rm -rf /var/lib/apt/lists/*

# From the image's Python, which is the one that Triton's Python backend embeds.
RUN python3 -m venv /opt/sdtriton
ENV PATH=/opt/sdtriton/bin:$PATH

COPY . /tmp/sdtriton
# TensorRT's bindings come without its libraries, so that engines are built by the library that Triton loads.
# The last two lines fail the build unless those two are of one version, and torch is built for CUDA.
RUN --mount=type=cache,target=/root/.cache/pip \
    pip install --constraint /tmp/sdtriton/constraints.txt '/tmp/sdtriton[server]' \
    && pip uninstall --yes onnxruntime \
    && pip install --constraint /tmp/sdtriton/constraints.txt onnxruntime-gpu tensorrt-cu13-bindings \
    && library=$(python -I /tmp/sdtriton/pipeline/engines/tensorrt_library.py) \
    && python -c "import tensorrt_bindings as trt; assert trt.__version__ == '$library', 'the image has TensorRT $library'" \
    && python -c "import torch; assert torch.version.cuda, 'this torch is built for the CPU alone'"

# Open to all, since `ops deploy compose` runs as whoever owns the repository on the host.
RUN install --directory --mode=1777 /srv/sdtriton/models /var/cache/sdtriton
# torch asks for the user's name, and an id from the host has none here.
ENV HOME=/var/cache/sdtriton HF_HOME=/var/cache/sdtriton/huggingface USER=triton-server
WORKDIR /srv/sdtriton
# The image's own `triton-server`.
USER 1000:1000

EXPOSE 8080
# It needs SDTRITON_API_KEY. Triton's own ports stay inside, unless --triton-host opens them.
CMD ["ops", "serve", "--host", "0.0.0.0"]
