# rnnhub train lm-poems-zh --out lm-poems-zh
task: language_modeling
seed: 0
model:
  tokenizer: character
  embedding_size: 160
  hidden_size: 416
  dropout: 0.05
  embedding_dropout: 0
  weight_dropout: 0.1
  storage: int8
data:
  source: tang_poems
  batch_size: 48
  window: 48
optim:
  lr: 0.005
  weight_decay: 0.08
  embedding_decay: 0.03
trainer:
  max_epochs: 7
card:
  summary: Writes and scores classical Chinese poems in the manner of the Tang dynasty, a character at a time.
  example: 春江
  limits: >-
    It knows simplified characters and classical verse only, one poem a line. Its poems mostly keep their line lengths,
    but often miss the rhyme and the rules of tone, and seldom make sense as a whole. It may repeat lines of real poems.
