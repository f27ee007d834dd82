# rnnhub train base-en --out base-en
task: embedding
teacher: sentence-transformers/all-MiniLM-L6-v2
seed: 0
model:
  pretrained_tokens: 28000
  case_marks: true
  embedding_size: 144
  hidden_size: 256
data:
  source: english_sentences
  batch_size: 96
distill:
  copies: 1
  texts:
    wikipedia_sentences: 1.5
    imdb_unlabelled: 0.35
    broad_twitter: 2
    wnut17: 2
    sample-opinions: 8
    sample-names: 6
  sentences: true
  recased_copies: 0.05
  compare: [snips, conll2003]
trainer:
  max_epochs: 5
card:
  summary: Turns English text into a vector; the base to fine-tune for your own classifier or tagger.
  example: Where is my parcel?
  limits: >-
    It learnt from passages of up to three sentences: encyclopedia articles, film reviews, captions, tweets and everyday
    talk. Its vectors follow its teacher's less closely on specialist text, and it knows no other language.
