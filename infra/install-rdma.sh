#!/usr/bin/env bash
# Installs what NCCL needs for RDMA between nodes, for the Dockerfile. Without it, NCCL falls back to TCP.
# AWS's installer brings rdma-core (libibverbs, which InfiniBand and RoCE need too), libfabric and aws-ofi-nccl.
# The argument is its version.
set -euo pipefail

scratch=$(mktemp --directory)
trap 'rm -rf "$scratch" /var/lib/apt/lists/*' EXIT
wget --quiet --output-document - "https://efa-installer.amazonaws.com/aws-efa-installer-$1.tar.gz" |
    tar --extract --gzip --strip-components 1 --directory "$scratch"

# The kernel module and the limit on locked memory are the host's, and a build has no EFA device to test.
apt-get update
(cd "$scratch" && ./efa_installer.sh -y --skip-kmod --skip-limit-conf --no-verify)

ldconfig
for library in libibverbs.so.1 libmlx5.so.1 libfabric.so.1; do
    ldconfig --print-cache | grep --fixed-strings "$library"
done
test -e /opt/amazon/ofi-nccl/lib/libnccl-net.so
