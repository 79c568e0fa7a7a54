# One image for the head and every worker. From the repository's root:
#   docker build -f deploy/Dockerfile -t covey:cuda .
#   docker build -f deploy/Dockerfile -t covey:cpu --build-arg TORCH_INDEX=URL .
# torch's default build for Linux brings its own CUDA libraries, so a GPU node needs only its driver. For the
# much smaller CPU image, URL is the index of PyTorch's CPU builds, which its installation page names.
FROM python:3.11-slim

# --compile needs g++, KubeRay's health checks call wget, and the cluster launcher copies files with rsync.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends g++ openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/*

ENV PIP_NO_CACHE_DIR=1 PIP_ROOT_USER_ACTION=ignore

ARG TORCH_INDEX=""
COPY constraints.txt /opt/covey/
RUN pip install -c /opt/covey/constraints.txt ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch

# Such as atari,mujoco.
ARG EXTRAS=""
COPY . /opt/covey
# The launcher's autoscaler calls AWS through boto3.
RUN pip install -c /opt/covey/constraints.txt "/opt/covey${EXTRAS:+[$EXTRAS]}" boto3

# GKE mounts the driver under /usr/local/nvidia. NVIDIA_VISIBLE_DEVICES stays unset: on Kubernetes it would
# show a pod the GPUs that it has not asked for.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility RAY_USAGE_STATS_ENABLED=0 \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin

RUN useradd --create-home --uid 1000 ray
USER 1000
WORKDIR /home/ray
CMD ["covey", "--help"]
