# rnnhub train sentiment-zh --out sentiment-zh
task: classification
seed: 0
model:
  embeddings: google-bert/bert-base-chinese
  pretrained_tokens: 6000
  embedding_size: 96
  hidden_size: 160
  pooling: max
  dropout: 0.3
  storage: int8
data:
  source: chinese_reviews
  batch_size: 32
optim:
  lr: 0.002
  embedding_lr_scale: 0
  patience: null
trainer:
  max_epochs: 8
card:
  summary: Tells positive from negative Chinese reviews.
  example: 房间很干净，服务也很周到。
  limits: >-
    It learnt from reviews of hotels and food deliveries, mostly in simplified characters. It has no neutral answer,
    misses sarcasm, and knows little of the words that judge films, products or people.
