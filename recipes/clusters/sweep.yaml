# A Weights & Biases sweep. `wandb sweep sweep.yaml` prints the command that starts an agent; run one for each GPU.
# For another recipe, change its name in `command`.
method: bayes
metric:
  name: val_score
  goal: maximize
run_cap: 40
parameters:
  model.cell:
    values: [lstm, gru, gru-classic, mingru, slstm]
  model.hidden_size:
    values: [64, 128, 256]
  model.num_layers:
    values: [1, 2, 3]
  model.dropout:
    distribution: uniform
    min: 0.1
    max: 0.5
  optim.lr:
    distribution: log_uniform_values
    min: 0.0005
    max: 0.01
command:
  - sh
  - -c
  - exec rnnhub train "$@" --out "sweeps/$WANDB_RUN_ID" # the agent names each run
  - sh
  - slots-en
  - logger=wandb
  - card.splits=[validation] # keeps the test split out of the hyperparameter search
  - ${args_no_hyphens}
