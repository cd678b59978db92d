# From the repository's root:  docker build -f deploy/Dockerfile -t gossip-peer .
FROM python:3.11-slim AS base
ENV PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
# A new volume takes its owner from the folder that it is mounted on.
RUN useradd --uid 10001 --create-home peer \
    && install -d -o peer -g peer -m 700 /state /home/peer/.config /home/peer/.config/peer


FROM base AS forwarder
COPY --chown=peer deploy/forward.py /opt/peer/
USER 10001
ENTRYPOINT ["python", "/opt/peer/forward.py"]


FROM base AS peer
# PyTorch's name for a build: cpu, or a CUDA version such as cu130, which brings its own CUDA libraries.
ARG COMPUTE=cpu
ARG TORCH=2.13.0
RUN pip install --extra-index-url "https://download.pytorch.org/whl/${COMPUTE}" "torch==${TORCH}"

# Dependencies before the source, so that a change of code rebuilds in seconds.
WORKDIR /opt/peer
COPY --chown=peer pyproject.toml ./
RUN python -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" \
    | pip install -r /dev/stdin
COPY --chown=peer README.md deploy/replica.py ./
COPY --chown=peer peer peer
RUN pip install --no-deps . && rm -r peer

USER 10001
WORKDIR /home/peer
ENV XDG_STATE_HOME=/state
EXPOSE 7654
HEALTHCHECK --interval=15s --timeout=10s --start-period=2m CMD ["peer", "health"]
ENTRYPOINT ["peer"]
CMD ["--help"]
