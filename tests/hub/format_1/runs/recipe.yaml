task: tagging
logger: none
model: {embedding_size: 8, hidden_size: 8, vocab_size: 300}
data: {source: sentences.conll, batch_size: 8}
optim: {lr: 0.03, warmup_steps: 0, embedding_lr_scale: 0}
trainer: {max_epochs: 3, accelerator: cpu}
