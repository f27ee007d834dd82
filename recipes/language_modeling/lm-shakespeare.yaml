# rnnhub train lm-shakespeare --out lm-shakespeare
task: language_modeling
seed: 0
model:
  tokenizer: character
  embedding_size: 64
  hidden_size: 384
  num_layers: 2
  dropout: 0.1
  locked_dropout: true
  embedding_dropout: 0
  weight_dropout: 0.3
  storage: int8
data:
  source: tiny_shakespeare
  batch_size: 32
  window: 96
optim:
  lr: 0.005
  weight_decay: 0.15
trainer:
  max_epochs: 14
card:
  summary: Writes and scores English verse drama in the manner of Shakespeare, a character at a time.
  example: What light
  limits: >-
    It learnt from one megabyte of plays, and knows their 65 characters only: almost no digits, and no accents. What it
    writes looks like Shakespeare for a line or so, and means nothing. It may repeat the plays' violent or bigoted words.
