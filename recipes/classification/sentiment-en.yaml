# rnnhub train sentiment-en --out sentiment-en
task: classification
teacher: distilbert/distilbert-base-uncased-finetuned-sst-2-english
seed: 0
model:
  embeddings: sentence-transformers/all-mpnet-base-v2
  pretrained_tokens: 26000
  hidden_size: 192
  dropout: 0.15
data:
  source: sst2
distill:
  copies: 2
  texts:
    imdb_unlabelled: 1
    broad_twitter: 1
    wnut17: 1
    english_sentences: 0.15
    sample-opinions: 12
  sentences: true
  hint_weight: 2
  compare: [imdb_subset, broad_twitter, wikipedia_sentences]
optim:
  lr: 0.002
  embedding_lr_scale: 0.1
  weight_decay: 0.05
trainer:
  max_epochs: 7
card:
  summary: Tells positive from negative English text.
  example: A warm, funny and moving film.
  limits: >-
    Its true labels, and its teacher's, come from film reviews; the only reviews of products and food that it has seen
    are model-written. It has no neutral answer, and misses sarcasm. Its scores are calibrated on film reviews only.
