# rnnhub train sentiment-tree-en --out sentiment-tree-en
task: trees
seed: 0
model:
  embeddings: sentence-transformers/all-mpnet-base-v2
  pretrained_tokens: 18000
  embedding_size: 128
  hidden_size: 128
  node_size: 192
  composition: tree-lstm
  parser_size: 96
  dropout: 0.35
  root_weight: 2
  parser_weight: 0.2
  storage: int8
data:
  source: sst5
  batch_size: 32
optim:
  lr: 0.003
  embedding_lr_scale: 0.5
  weight_decay: 0.1
  schedule: constant
  average_from_epoch: 6
  patience: null
trainer:
  max_epochs: 16
  check_val_every_n_epoch: 2
card:
  summary: Gives the sentiment of English text, and of each phrase in it, on a scale of five.
  example: The plot is thin, but the acting is wonderful.
  limits: >-
    It learnt from single sentences of film reviews, misses sarcasm, and knows little of the words that judge products,
    food or people. Accuracy is that of the root, given the treebank's own tree; raw_text_accuracy is that of the same
    sentences as typed, which the model parses itself. A phrase's label can depend on the rest of its sentence.
    Scores are not calibrated.
