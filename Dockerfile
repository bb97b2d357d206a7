# docker build -t evit-jax .                                 for NVIDIA GPUs
# docker build -t evit-jax --build-arg EXTRAS=tpu,gcs .      for Cloud TPU
# This file has never been built: see docs/clusters.md.
FROM python:3.12-slim AS wheel
WORKDIR /source
COPY . .
RUN pip wheel --no-deps --wheel-dir /wheels .

# JAX's wheels bring CUDA or libtpu with them, so the host needs only its driver.
FROM python:3.12-slim
ARG EXTRAS=cuda,gcs
# With kubectl, one Job of a chain waits for another.
RUN apt-get update && apt-get install -y --no-install-recommends kubernetes-client && rm -r /var/lib/apt/lists
RUN --mount=from=wheel,source=/wheels,target=/wheels \
    pip install --no-cache-dir "$(echo /wheels/*.whl)[${EXTRAS}]"
# GKE mounts the driver in /usr/local/nvidia, and leaves it to the image to look there.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
ENV PYTHONUNBUFFERED=1
CMD ["evit", "--help"]
