# rnnhub train slots-en --out slots-en
task: tagging
seed: 0
model:
  embeddings: sentence-transformers/all-MiniLM-L6-v2
  pretrained_tokens: 11000
  embedding_size: 80
  hidden_size: 128
  num_layers: 2
  dropout: 0.3
  embedding_dropout: 0.1
  storage: int8
data:
  source: snips
  batch_size: 64
  swapped_copies: 2
  punctuated_copies: 0.5
optim:
  lr: 0.005
  embedding_lr_scale: 2
trainer:
  max_epochs: 6
card:
  license: cc0-1.0 # of the corpus; the embeddings are Apache-2.0
  summary: Finds the intent and the slots of an English request to a voice assistant.
  example: Book a table for four in Lyon at 8 pm
  limits: >-
    It knows seven intents, about music, playlists, the weather, restaurants, books, cinemas and titles, and gives one
    of them to any text, however unrelated. It learnt from short requests in lower case, and misses values unlike
    theirs, such as the name of a band. Fine-tune it for your own requests.
