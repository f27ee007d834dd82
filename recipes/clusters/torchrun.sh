#!/usr/bin/env bash
# Multi-node training. Run it on each node, with a zero-based NODE_RANK and with --out on shared storage.
#
#   NODES=2 NODE_RANK=0 MAIN=node0 DEVICES=8 bash torchrun.sh ner-en --out /shared/runs/ner data.batch_size=512
set -euo pipefail

exec torchrun --nnodes "$NODES" --node-rank "$NODE_RANK" --nproc-per-node "$DEVICES" \
    --master-addr "$MAIN" --master-port "${PORT:-29500}" \
    -m rnnhub train "$@" \
    trainer.accelerator="${ACCELERATOR:-cuda}" trainer.devices="$DEVICES" trainer.num_nodes="$NODES"
