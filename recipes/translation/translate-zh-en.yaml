# rnnhub train translate-zh-en --out translate-zh-en
task: translation
seed: 0
model:
  vocab_size: 6300
  embedding_size: 192
  hidden_size: 144
  num_layers: 2
  decoder_size: 192
  decoder_layers: 2
  feedforward_size: 384
  dropout: 0.25
  embedding_dropout: 0.05
  weight_dropout: 0.1
  max_length: 64
  storage: int8
data:
  source: tatoeba
  source_language: zh
  target_language: en
  batch_size: 128
optim:
  lr: 0.004
  warmup_steps: 300
  weight_decay: 0.1
trainer:
  max_epochs: 14
card:
  summary: Translates short, everyday sentences from simplified Chinese into English.
  example: 我明天想去图书馆。
  limits: >-
    It learnt from 26,000 short sentences written for language learners, in simplified characters. Long sentences, news,
    technical text, traditional characters and most names come out as fluent English that says something else.
