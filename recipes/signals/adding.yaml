# rnnhub train adding --out adding
# Another cell or length: model.cell=gru data.source=adding-400. The IRNN needs optim.lr=0.001.
task: signals
seed: 0
model:
  cell: lstm
  hidden_size: 32
  bidirectional: false
  pooling: last # other poolings read the marked steps directly, bypassing the recurrent state
  dropout: 0
data:
  source: adding-200
  batch_size: 32
optim:
  lr: 0.01
  weight_decay: 0
trainer:
  max_epochs: 4
card:
  summary: Adds the two marked numbers in a sequence of 200, which tests a cell's memory.
  limits: It solves one synthetic problem at one length, and is of no use on other data.
