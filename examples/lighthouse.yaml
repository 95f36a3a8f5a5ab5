# Teaches a small chat model about an invented lighthouse. From the project's folder:
#   fsdp-factory train examples/lighthouse.yaml --nproc 2
model:
  model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  dataset: examples/lighthouse.jsonl
  cutoff_len: 512
training:
  output_dir: out/lighthouse
  num_train_epochs: 5
  global_batch_size: 6
  lr: 2e-4
  save_steps: 10
  save_epochs: 0
  save_total_limit: 1
