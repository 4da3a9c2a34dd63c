# torch's wheels bring the CUDA libraries and the host brings the driver, so a plain base is enough.
ARG BASE_IMAGE=debian:trixie-slim
FROM ${BASE_IMAGE}

# Triton compiles a small C launcher for its kernels at run time.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends ca-certificates gcc libc6-dev python3-dev python3-venv \
    && rm -rf /var/lib/apt/lists/*

# The dependencies are most of the image, and change less often than the source.
COPY docker/requirements.txt /opt/requirements.txt
RUN python3 -m venv /opt/venv \
    && /opt/venv/bin/pip install --no-cache-dir --no-deps --only-binary :all: --requirement /opt/requirements.txt

COPY docker/healthcheck.py /opt/healthcheck.py
COPY . /tmp/source
RUN /opt/venv/bin/pip install --no-cache-dir --no-deps --no-build-isolation /tmp/source \
    && /opt/venv/bin/pip check \
    && rm -rf /tmp/source \
    && chmod a+r /opt/healthcheck.py \
    && install -d -m 1777 /data

# HOME and USER are for `--user` ids that /etc/passwd does not know. /usr/local/nvidia is where GKE mounts the driver.
ENV PATH=/opt/venv/bin:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin:/usr/local/nvidia/bin \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    NVIDIA_VISIBLE_DEVICES=all \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    HOME=/tmp \
    USER=fp8-server \
    HF_HOME=/data \
    TRITON_CACHE_DIR=/data/triton \
    PORT=80

EXPOSE 80
# The long start period allows for a first download.
HEALTHCHECK --interval=15s --timeout=5s --start-period=30m CMD ["python3", "/opt/healthcheck.py"]
ENTRYPOINT ["text-generation-launcher"]
