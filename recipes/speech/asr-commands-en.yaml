# rnnhub train asr-commands-en --out asr-commands-en
task: speech
seed: 0
model:
  mel_bins: 40
  highest_hz: 3600 # six digits come mostly from 8 kHz recordings, so bandwidth must not be a cue
  hidden_size: 192
  num_layers: 3
  bidirectional: false
  lookahead: 6
  dropout: 0.15
  storage: int8
data:
  source: speech_commands
  joined_clips: 3
  silence_share: 0.04
  batch_size: 32
  trim_probability: 0.7
  narrowband_probability: 0.0
  warp_change: 0.1
  tempo_change: 0.2
  colouring_db: 4
  snr_db: [5, 40]
  gain_db: [-20, 10]
  mix:
    - source: fsdd
      joined_clips: 3
      skip_speakers: {train: [theo], validation: [theo]}
      only_speakers: {test: [theo]}
    - source: an4
      weight: 6
      only_words: [zero, one, two, three, four, five, six, seven, eight, nine, go]
optim:
  lr: 0.003
  warmup_steps: 300
  weight_decay: 0.1
  patience: null
trainer:
  max_epochs: 54
  check_val_every_n_epoch: 3
card:
  summary: Hears the digits zero to nine and up, down, left, right and go, alone or in a row, as they are spoken.
  limits: >-
    It knows these fifteen English words and no others: any other speech comes out as them or as misspellings, so it
    cannot serve as a wake word. Two, three, four, six, seven and nine were learnt from far fewer voices than the
    rest. Its fsdd test score is for one speaker, whom training and validation never heard.
