# rnnhub train imdb-hierarchical --out imdb-hierarchical
# With model.segments=null it trains the flat encoder that docs/performance.md compares it with.
task: classification
base: sentiment-en
seed: 0
model:
  segments: sentences
  pooling: attention
data:
  source: imdb_subset
  batch_size: 32
optim:
  lr: 0.001
  patience: null
trainer:
  max_epochs: 2
  val_check_interval: 0.5
card:
  summary: Tells positive from negative English film reviews, and shows the sentences and words that it attended to.
  example: The first hour drags. Then it finds its feet, and the ending is a joy.
  limits: >-
    It learnt from film reviews that gave at most 4 or at least 7 stars of 10, so it has no neutral answer.
    Its scores are calibrated on those only.
