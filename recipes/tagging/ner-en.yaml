# rnnhub train ner-en --out ner-en
task: tagging
teacher: dslim/bert-base-NER
seed: 0
model:
  embeddings: sentence-transformers/all-mpnet-base-v2
  case_marks: true
  hidden_size: 176
  dropout: 0.3
  embedding_dropout: 0.04
data:
  source: conll2003
distill:
  copies: 7
  texts:
    wikipedia_sentences: 0.6
    broad_twitter: 1
    wnut17: 1
    imdb_unlabelled: 0.04
    sample-names: 8
    sample-opinions: 1
  sentences: true
  gold_weight: 1
  hint_weight: 4
  compare: [broad_twitter, wikipedia_sentences]
optim:
  embedding_lr_scale: 0.1
  weight_decay: 0.05
trainer:
  max_epochs: 8
card:
  summary: Finds people, organisations, places and other names in English text.
  example: Angela Merkel visited Paris.
  limits: >-
    Its true labels, and its teacher's, come from Reuters news of 1996. Expect more mistakes on tweets, on text without
    capitals, on recent names and in specialist fields. It does not find dates, amounts or nested names.
