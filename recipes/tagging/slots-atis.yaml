# rnnhub train slots-atis --out slots-atis
task: tagging
seed: 0
model:
  embeddings: sentence-transformers/all-MiniLM-L6-v2
  pretrained_tokens: 11000
  embedding_size: 128
  hidden_size: 128
  num_layers: 2
  dropout: 0.3
  embedding_dropout: 0.1
data:
  source: atis
  batch_size: 32
  swapped_copies: 1
optim:
  lr: 0.005
  embedding_lr_scale: 2
trainer:
  max_epochs: 16
card:
  summary: Finds the intent and the slots of an English question about flights.
  example: show me flights from boston to denver on monday morning
  limits: It learnt from transcripts of 1990, without punctuation, about a few dozen cities in North America.
