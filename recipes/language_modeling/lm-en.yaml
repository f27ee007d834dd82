# rnnhub train lm-en --out lm-en
task: language_modeling
seed: 0
model:
  tokenizer: subword
  vocab_size: 8000
  embedding_size: 256
  hidden_size: 448
  num_layers: 2
  dropout: 0.08
  embedding_dropout: 0
  weight_dropout: 0.1
  storage: int8
data:
  source: english_prose
  batch_size: 48
  window: 64
optim:
  lr: 0.004
  weight_decay: 0.1
  embedding_decay: 0.04
trainer:
  max_epochs: 4
card:
  summary: Writes and scores English prose, and is a base for fine-tuning. It learnt from Wikipedia and film reviews.
  example: The film was
  limits: >-
    It learnt from three million words. What it writes is grammatical for a phrase or so and is not true, even where it
    names real people; it may repeat the reviews' rude or bigoted words. Its Wikipedia text had <unk> for rare words, so it
    gives those too little probability, and generation leaves <unk> out.
