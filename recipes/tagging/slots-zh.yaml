# rnnhub train slots-zh --out slots-zh
task: tagging
seed: 0
model:
  embeddings: google-bert/bert-base-chinese
  pretrained_tokens: 6000
  embedding_size: 64
  hidden_size: 96
  num_layers: 2
  dropout: 0.25
  embedding_dropout: 0.1
  storage: int8
data:
  source: travel_zh
  batch_size: 64
optim:
  lr: 0.005
  embedding_lr_scale: 0
trainer:
  max_epochs: 4
card:
  summary: Finds the departure, destination, date and time in a Chinese travel request.
  example: 我想在6月1日从台北抵达上海
  limits: >-
    All but 300 of its training sentences are model-written, and the real rows that score it are few, short and plain.
    Expect more mistakes on long or unusual wording, and on traditional characters. It marks dates and times without
    resolving them, leaves stops on the way unmarked, and has no intents.
