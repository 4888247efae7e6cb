# Tuneloft for AMD cards. In a clone: docker build -f docker/rocm.Dockerfile -t tuneloft:rocm .
# torch brings ROCm's libraries, so the host needs only the amdgpu driver.
FROM python:3.12-slim-bookworm

# Triton compiles at run time, and rewards run the model's code under bubblewrap.
RUN apt-get update \
    && apt-get install -y --no-install-recommends bubblewrap curl gcc libc6-dev libatomic1 libdrm-amdgpu1 libnuma1 \
    && rm -rf /var/lib/apt/lists/*

# docs/hardware.md says which index suits which card.
ARG TORCH_INDEX=https://download.pytorch.org/whl/rocm7.2
COPY . /src
# Pods run under the user's own id and cannot write bytecode, so it is compiled here.
RUN HOME=/tmp/build XDG_DATA_HOME=/opt UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1 \
    sh /src/install.sh --no-launch --device amd --torch-index "$TORCH_INDEX" \
    && rm -rf /tmp/build /opt/tuneloft

ENV PATH=/opt/tuneloft-program/environment/bin:$PATH
ENV TUNELOFT_HOME=/data/tuneloft HF_HOME=/data/huggingface
EXPOSE 8642
CMD ["tuneloft", "serve", "--host", "0.0.0.0", "--no-browser"]
