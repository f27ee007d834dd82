# rnnhub train forecast-sunspots --out forecast-sunspots
task: forecasting
seed: 0
model:
  window: 264 # two solar cycles
  horizon: 24
  segment: 12
  cell: gru
  hidden_size: 48
  dropout: 0.2
  loss: mae
data:
  source: monthly_sunspots
  batch_size: 32
optim:
  lr: 0.003
  average_from_epoch: 5
trainer:
  max_epochs: 20
card:
  summary: Forecasts two years of monthly sunspot numbers, with intervals.
  limits: >-
    It learnt from the Zurich numbers of 1749 to 1895. Those published since 2015 are on a higher scale.
    It is a demonstration, not a space-weather service, and must be fine-tuned before it forecasts anything else.
