# Not run in full: these settings are a starting point, tried only for a few steps on the five-hour set.
# rnnhub prepare asr-en-960, which caches 44 GB of features; then launch it as `rnnhub recipes slurm` shows.
task: speech
seed: 0
checkpoint_seconds: 600
model:
  channels: 64
  hidden_size: 512
  num_layers: 8
  stride: 4
data:
  source: librispeech_960
  batch_size: 256 # global, across all devices
  batch_tokens: 400000
  silence_share: 0.005
optim:
  lr: 0.001
  warmup_steps: 2000
  weight_decay: 0.05
  patience: null
trainer:
  max_epochs: 60
card:
  summary: Transcribes read English, from 960 hours of LibriSpeech. For a cluster; not run in full.
  limits: It learnt from audiobooks, and writes lower-case letters and apostrophes, with no punctuation or figures.
