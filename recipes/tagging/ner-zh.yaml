# rnnhub train ner-zh --out ner-zh
task: tagging
seed: 0
model:
  embeddings: google-bert/bert-base-chinese
  pretrained_tokens: 7600
  embedding_size: 128
  hidden_size: 176
  num_layers: 2
  dropout: 0.2
  embedding_dropout: 0.02
  storage: int8
data:
  source: msra_ner
  batch_size: 48
  passage_copies: 0.02
optim:
  lr: 0.004
  embedding_lr_scale: 1
  weight_decay: 0.05
trainer:
  max_epochs: 14
card:
  summary: Finds people, places and organisations in Chinese text.
  example: 李明在北京大学读书，毕业后去了上海。
  limits: >-
    It learnt from mainland newspapers of the 1990s, in simplified characters. Expect many more mistakes on chat,
    traditional characters, recent companies and names in Latin letters. It does not find dates, amounts or nested names.
