# docs/container.md is the manual. docker/check.sh builds this same file on stand-ins for these two images.
ARG BASE_IMAGE=nvidia/cuda:13.0.3-devel-ubuntu24.04@sha256:7d56ebe2b7cd864a60dca3c8b2d0a39f8fc110417e8253e32505c3387f59119c
ARG PYTHON_IMAGE=python:3.14.7-slim-bookworm@sha256:9ab8d9c8514b44f90cf0029dd42fdd7e9e211e639c8b995304cc04568dee900f
FROM ${PYTHON_IMAGE} AS python
FROM ${BASE_IMAGE}

# Triton compiles a launcher as vLLM starts, which takes a C compiler. The other libraries are Python's.
# Ubuntu withdraws each superseded version, so a pin here would soon stop the build.
# hadolint ignore=DL3008
RUN apt-get update \
    && DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
        ca-certificates gcc libc6-dev libffi8 libsqlite3-0 tzdata \
    && rm -rf /var/lib/apt/lists/*

# The base's own Python is 3.12, and NVIDIA's images of a later Ubuntu ask for a later driver.
COPY --from=python /usr/local/bin /usr/local/bin
COPY --from=python /usr/local/include /usr/local/include
COPY --from=python /usr/local/lib /usr/local/lib

# That image ships no bytecode.
# The environment is not under /opt, which a folder of the host's, mounted at its own path, might hide.
RUN ldconfig && python3 -m compileall -q /usr/local/lib/python3.* && python3 -m venv /usr/local/venv
ENV PATH=/usr/local/venv/bin:$PATH

# rouge-score has no wheel. The locked setuptools goes in first to build it, or pip would fetch an unhashed one.
# pip also compiles the bytecode, which a read-only root could not keep at run time.
COPY docker/requirements.lock /usr/local/src/requirements.lock
RUN sed -n '/^setuptools==/,/[^\\]$/p' /usr/local/src/requirements.lock >/tmp/setuptools.lock \
    && pip install --no-cache-dir --require-hashes --no-deps --requirement /tmp/setuptools.lock \
    && pip install --no-cache-dir --require-hashes --no-deps --no-build-isolation \
        --requirement /usr/local/src/requirements.lock \
    && rm /tmp/setuptools.lock

# The code comes after the packages, so that changing it reinstalls none of them.
# Any uid may write to the three folders, because --user can name any.
COPY . /usr/local/src/sdu
RUN pip install --no-cache-dir --no-index --no-build-isolation "/usr/local/src/sdu[vllm,ray]" \
    && pip check \
    && useradd --uid 10001 --user-group --no-log-init --home-dir /tmp sdu \
    && install --directory --mode 1777 /sdu /sdu/runs /cache

# HOME holds the caches of Triton, vLLM and Matplotlib, and /tmp is writable even under a read-only root.
# USER answers libraries that ask for the name of a uid with no passwd entry.
# Apptainer brings the host's home and variables along, and the two Python settings keep its packages out.
ARG SDU_COMMIT=""
ENV HOME=/tmp \
    USER=sdu \
    HF_HOME=/cache \
    PYTHONNOUSERSITE=1 \
    PYTHONPATH="" \
    SDU_CONTAINER=1 \
    SDU_COMMIT=${SDU_COMMIT}

LABEL org.opencontainers.image.title="sdu" \
      org.opencontainers.image.description="Reproduce the paper 'Syntax-Diversified Unlearning' and get a verdict" \
      org.opencontainers.image.version="0.2.0" \
      org.opencontainers.image.licenses="MIT" \
      org.opencontainers.image.revision="${SDU_COMMIT}"

# No VOLUME: sdu warns of a missing mount, and could not tell an anonymous volume from a real one.
USER 10001:10001
WORKDIR /sdu
# Process 1 gets only the signals that it handles. Python handles SIGINT, but not the default SIGTERM.
STOPSIGNAL SIGINT
ENTRYPOINT ["sdu"]
CMD ["--help"]
