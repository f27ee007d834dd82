# rnnhub train autoencoder-en --out autoencoder-en
task: autoencoding
seed: 0
model:
  vocab_size: 3000
  embedding_size: 128
  hidden_size: 192
  vector_size: 256
  decoder_size: 288
  dropout: 0.0
  max_length: 32
  storage: int8
data:
  source: english_sentences
  batch_size: 256
  batch_tokens: 1024  # gives tokens of long and short sentences equal weight in the loss
optim:
  lr: 0.0012
  warmup_steps: 100
  weight_decay: 0.05
trainer:
  max_epochs: 6
card:
  summary: Encodes a short English sentence as a vector of 256 numbers, and decodes the sentence from it.
  example: The train to the coast leaves at noon.
  limits: >-
    It learnt from sentences of up to 80 characters. Names, numbers, rare words and the middle of a long sentence often
    come back changed, and other scripts are lost. Its vectors record wording and word order more than meaning, so
    paraphrases need not lie close together.
