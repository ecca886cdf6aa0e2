model:
  name: examples/finetune_text.py:LoRA
  encoder: sentence-transformers/all-MiniLM-L6-v2
dataset:
  name: table
  path: docstrings.csv
  label: package
  document: text
  tokenizer: ${model.encoder}
  max_tokens: 32
partition: iid
nodes: 5
train: {optimizer: adam, lr: 0.01, batch_size: 16}
rounds: 30
eval: {every: 10, samples: 100}
