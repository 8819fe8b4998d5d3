# NOT BUILT: this file has never been through `docker build`, nor run on a GPU. docs/serving.md says how to run it.
# NVRTC comes with the TensorRT extra and compiles the plugins' kernels at the first load.
ARG BASE=nvidia/cuda:13.0.1-base-ubuntu24.04
FROM ${BASE}
ARG TENSORRT=tensorrt-cu13
RUN apt-get update && apt-get install -y --no-install-recommends python3-venv && rm -r /var/lib/apt/lists/* \
    && python3 -m venv /opt/venv && useradd --create-home tallyrt \
    && install -d -o tallyrt /home/tallyrt/.cache
ENV PATH=/opt/venv/bin:$PATH
RUN --mount=type=bind,target=/source pip install --no-cache-dir "/source[serve,${TENSORRT}]"
USER tallyrt
EXPOSE 8000
HEALTHCHECK --start-period=30m CMD ["python", "-c", "import urllib.request as x; x.urlopen('http://127.0.0.1:8000/ready')"]
# It refuses to start without TALLYRT_TOKEN or --token-file. The back end is named, so that it never moves to the CPU.
ENTRYPOINT ["tallyrt", "serve", "--model", "/bundle", "--host", "0.0.0.0", "--backend", "tensorrt"]
