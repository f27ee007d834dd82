#!/usr/bin/env bash
# Single-node training on all GPUs; Lightning starts one process per GPU.
#
#   bash one-node.sh ner-en --out runs/ner data.batch_size=256
set -euo pipefail

exec rnnhub train "$@" trainer.accelerator="${ACCELERATOR:-cuda}" trainer.devices="${DEVICES:-auto}"
