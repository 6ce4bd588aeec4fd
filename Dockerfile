# One image exports and serves, since a TensorRT plan loads only in the very TensorRT that built it.
FROM nvcr.io/nvidia/tritonserver:26.10-py3

USER root
RUN apt-get update \
    && apt-get install --yes --no-install-recommends python3-venv \
    && rm -rf /var/lib/apt/lists/*

# From the image's Python, which is the one that Triton's Python backend embeds.
RUN python3 -m venv /opt/sdtriton
ENV PATH=/opt/sdtriton/bin:$PATH

COPY . /tmp/sdtriton
# TensorRT's bindings come without its libraries, so that engines are built by the library that Triton loads.
RUN --mount=type=cache,target=/root/.cache/pip \
    pip install --constraint /tmp/sdtriton/constraints.txt '/tmp/sdtriton[server]' \
    && pip uninstall --yes onnxruntime \
    && tensorrt=$(python -I /tmp/sdtriton/pipeline/engines/tensorrt_library.py) \
    && pip install --constraint /tmp/sdtriton/constraints.txt onnxruntime-gpu "tensorrt-cu13-bindings==${tensorrt%.*}.*" \
    && python -c "import tensorrt_bindings"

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
