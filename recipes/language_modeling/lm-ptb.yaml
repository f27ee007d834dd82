# rnnhub train lm-ptb --out lm-ptb
task: language_modeling
seed: 0
model:
  tokenizer: word
  vocab_size: 10000
  embedding_size: 400
  hidden_size: 400
  num_layers: 2
  dropout: 0.35
  embedding_dropout: 0.1
  weight_dropout: 0.35
  activation_penalty: 1
  temporal_penalty: 1
data:
  source: ptb
  batch_size: 32
  window: 48
optim:
  lr: 0.004
  weight_decay: 0.15
  embedding_decay: 0.08
trainer:
  max_epochs: 20
card:
  summary: A word-level language model of the Penn Treebank, for comparison with published results.
  example: the stock market
  limits: >-
    It knows 10,000 lower-case words of 1989 financial news, with no punctuation and with N for every number. It is a
    benchmark, and of little use on other text.
