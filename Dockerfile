# docker build --target gateway|cpu|gpu .     See docs/kubernetes.md.
ARG BASE=docker.io/library/debian:12-slim

FROM ${BASE} AS python
ARG DEBIAN_FRONTEND=noninteractive
# Debian keeps only the newest build of a package, so a pinned one would soon not install.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates python3 tini \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 1000 warmgate \
    && useradd --uid 1000 --gid 1000 --create-home --shell /bin/bash warmgate
ENV HOME=/home/warmgate \
    HF_HOME=/home/warmgate/.cache/huggingface \
    RAY_USAGE_STATS_ENABLED=0 \
    PYTHONUNBUFFERED=1 \
    PATH=/opt/warmgate/venv/bin:${PATH}:/opt/warmgate/vllm/bin:/usr/local/nvidia/bin
# Without the first file, Ray asks the cloud metadata address where it runs.
# The second is for login shells, as KubeRay may start, which reset PATH.
RUN mkdir -p "${HF_HOME}" \
    && echo '{}' >"${HOME}/ray_bootstrap_config.yaml" \
    && chown -R 1000:1000 "${HOME}" \
    && echo "export PATH=${PATH}" >/etc/profile.d/warmgate.sh
WORKDIR /home/warmgate
ENTRYPOINT ["/usr/bin/tini", "--"]


# Triton and torch.compile build code while vLLM runs. NCCL finds InfiniBand through
# libibverbs, and KubeRay's probes call wget.
FROM python AS node
ARG DEBIAN_FRONTEND=noninteractive
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends \
        g++ ibverbs-providers libnuma1 python3-dev python3-pip python3-venv wget \
    && rm -rf /var/lib/apt/lists/*


FROM node AS wheel
WORKDIR /source
COPY pyproject.toml README.md LICENSE ./
COPY routing routing
COPY gateway gateway
COPY engine engine
COPY cli cli
RUN pip wheel --no-cache-dir --no-deps --wheel-dir /wheel .


FROM node AS gateway-venv
COPY requirements-gateway.lock /tmp/
RUN python3 -m venv --without-pip /opt/warmgate/venv \
    && pip --python /opt/warmgate/venv install \
        --no-cache-dir --require-hashes --requirement /tmp/requirements-gateway.lock
COPY --from=wheel /wheel /wheel
RUN pip --python /opt/warmgate/venv install --no-cache-dir --no-deps /wheel/*.whl


FROM node AS node-venv
COPY requirements.lock /tmp/
RUN python3 -m venv --without-pip /opt/warmgate/venv \
    && pip --python /opt/warmgate/venv install \
        --no-cache-dir --require-hashes --requirement /tmp/requirements.lock
COPY --from=wheel /wheel /wheel
RUN pip --python /opt/warmgate/venv install --no-cache-dir --no-deps /wheel/*.whl


FROM node AS cpu
COPY --from=node-venv /opt/warmgate/venv /opt/warmgate/venv
# Outside the home folder, where a volume would hide it.
RUN HOME=/tmp/home XDG_DATA_HOME=/opt PIP_NO_CACHE_DIR=1 warmgate install-vllm --device cpu \
    && rm -rf /tmp/home
USER 1000:1000
EXPOSE 8000
CMD ["warmgate", "serve", "-c", "/etc/warmgate/warmgate.yaml", "--host", "0.0.0.0"]


FROM node AS gpu
# vLLM comes first, so that a change to warmgate leaves its gigabytes in the cache.
COPY requirements-vllm-gpu.lock /opt/warmgate/
RUN python3 -m venv --without-pip /opt/warmgate/vllm \
    && pip --python /opt/warmgate/vllm install --no-cache-dir --no-deps \
        --require-hashes --requirement /opt/warmgate/requirements-vllm-gpu.lock
COPY --from=node-venv /opt/warmgate/venv /opt/warmgate/venv
# Has NVIDIA's container runtime mount the driver and nvidia-smi. GKE mounts them itself, in
# /usr/local/nvidia.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    LIBRARY_PATH=/usr/local/nvidia/lib64
USER 1000:1000
EXPOSE 8000
CMD ["warmgate", "serve", "-c", "/etc/warmgate/warmgate.yaml", "--host", "0.0.0.0"]


FROM python AS gateway
COPY --from=gateway-venv /opt/warmgate/venv /opt/warmgate/venv
USER 1000:1000
EXPOSE 8000
CMD ["warmgate", "gateway", "--controller", "http://127.0.0.1:8001", "--host", "0.0.0.0"]
