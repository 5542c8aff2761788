# Any image with apt whose python3 is 3.11 or later. No CUDA toolkit is needed: NVRTC comes with torch,
# and the driver with the node.
ARG BASE_IMAGE=docker.io/library/debian:bookworm-slim

FROM ${BASE_IMAGE} AS python
# g++ builds the kernels of --device cpu. tini reaps the children of a compiler that was stopped.
RUN apt-get update \
 && apt-get install -y --no-install-recommends ca-certificates g++ python3 python3-venv tini \
 && rm -rf /var/lib/apt/lists/* /var/cache/apt/archives/*.deb
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1

# Several gigabytes, so they have a layer that changes only with pyproject.toml.
FROM python AS dependencies
ARG TORCH=torch==2.13.0
ARG TORCH_INDEX_URL=
COPY pyproject.toml /source/
RUN python3 -m venv /opt/mixwell \
 && python3 -c "import tomllib; print(*tomllib.load(open('/source/pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" > /source/requirements.txt \
 && /opt/mixwell/bin/pip install ${TORCH_INDEX_URL:+--index-url "$TORCH_INDEX_URL"} "$TORCH" \
 && /opt/mixwell/bin/pip install "$TORCH" -r /source/requirements.txt

FROM python AS project
COPY . /source/
RUN python3 -m venv /opt/mixwell \
 && /opt/mixwell/bin/pip install --no-deps --root /installed /source

FROM python
RUN useradd --uid 10001 --user-group --no-create-home --home-dir /var/cache/mixwell --shell /usr/sbin/nologin mixwell \
 && install -d -o mixwell -g mixwell -m 0770 /var/lib/mixwell /var/cache/mixwell
COPY --from=dependencies /opt/mixwell /opt/mixwell
COPY --from=project /installed/opt/mixwell /opt/mixwell

# The server refuses to start on this address until it has tokens, a client CA or leave to do without.
# LD_LIBRARY_PATH is where some clusters mount the driver.
ENV PATH=/opt/mixwell/bin:/usr/local/bin:/usr/bin:/bin \
    HOME=/var/cache/mixwell \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    MIXWELL_DEVICE=cuda \
    MIXWELL_LISTEN=0.0.0.0:50051 \
    MIXWELL_HEALTH_LISTEN=0.0.0.0:50052 \
    MIXWELL_METRICS_LISTEN=0.0.0.0:9464 \
    MIXWELL_STATE_DIR=/var/lib/mixwell \
    MIXWELL_CACHE_DIR=/var/cache/mixwell/kernels
USER 10001:10001
# Nothing else is written, so the root file system may be read-only.
VOLUME ["/var/lib/mixwell", "/var/cache/mixwell", "/tmp"]
EXPOSE 50051 50052 9464
HEALTHCHECK --interval=15s --timeout=5s --start-period=2m CMD ["python", "-m", "mixwell_server.probe"]
ENTRYPOINT ["tini", "--", "mixwell"]
CMD ["serve"]
