# rnnhub train asr-an4-en --out asr-an4-en
task: speech
base: asr-en
seed: 0
model:
  dropout: 0.15
  storage: int8
data:
  source: an4
  batch_size: 16
  reverb_probability: 0.1
  narrowband_probability: 0.05
  noise_probability: 0.3
  snr_db: [15, 40]
  time_masks_per_second: 1.5
optim:
  lr: 0.0015
  warmup_steps: 100
  weight_decay: 0.1
  patience: null
trainer:
  max_epochs: 30
  check_val_every_n_epoch: 5
card:
  summary: Transcribes spelled names and addresses, numbers and dates in English.
  limits: >-
    It was fine-tuned on 38 minutes of American speakers at a close microphone, who use about 100 words: the letters of
    the alphabet, numbers, months and a few commands such as enter, erase and stop. Any other speech comes out as those
    words, or as scraps of them.
