# rnnhub train forecast-etth1 --out forecast-etth1
# SegRNN (Lin et al. 2023) with half its hidden size.
task: forecasting
seed: 0
model:
  window: 720
  horizon: 96
  segment: 48
  cell: gru
  hidden_size: 256
  dropout: 0.5
  loss: mae
data:
  source: etth1
  batch_size: 64
optim:
  lr: 0.001
  average_from_epoch: 3
trainer:
  max_epochs: 8
  precision: bf16-mixed
card:
  summary: Forecasts four days of an electricity transformer's hourly loads and oil temperature.
  limits: It learnt from one year of one transformer. Fine-tune it before using it on any other series.
