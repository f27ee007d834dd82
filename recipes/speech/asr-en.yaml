# rnnhub train asr-en --out asr-en
task: speech
seed: 0
model:
  channels: 48
  hidden_size: 160
  num_layers: 5
  stride: 4
  dropout: 0.15
  storage: int8
data:
  source: librispeech
  batch_size: 8
  batch_tokens: 16000
  reverb_probability: 0.1
  narrowband_probability: 0.1
  noise_probability: 0.3
  snr_db: [15, 40]
  time_masks_per_second: 2
  frequency_mask_share: 0.22
  warp_change: 0.08
  tempo_change: 0.15
optim:
  lr: 0.002
  warmup_steps: 300
  weight_decay: 0.1
  patience: null
trainer:
  max_epochs: 140
  check_val_every_n_epoch: 5
card:
  summary: Transcribes read English letter by letter; a base for fine-tuning.
  limits: >-
    It learnt from five hours of audiobooks by 28 readers, so it spells by ear and gets many words wrong. It writes
    lower-case letters and apostrophes, with no punctuation or figures. Conversation, noise, music and accents unlike
    the readers' make it much worse. Fine-tune it on your own recordings, or add a language model.
