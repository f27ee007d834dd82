# rnnhub train translate-de-en --out translate-de-en
task: translation
seed: 0
model:
  vocab_size: 7000
  embedding_size: 256
  hidden_size: 192
  num_layers: 2
  decoder_size: 256
  decoder_layers: 2
  feedforward_size: 512
  dropout: 0.25
  embedding_dropout: 0.05
  weight_dropout: 0.1
  max_length: 64
  storage: int8
data:
  source: multi30k
  source_language: de
  target_language: en
  batch_size: 96
optim:
  lr: 0.003
  warmup_steps: 300
  weight_decay: 0.1
trainer:
  max_epochs: 14
card:
  summary: Translates German descriptions of photographs into English.
  example: Ein Mann fährt mit dem Fahrrad über eine Brücke.
  limits: >-
    It learnt from 29,000 captions of photographs: single sentences in the present tense about people, animals and
    places. Questions, conversation, news and most names come out as fluent English that says something else.
