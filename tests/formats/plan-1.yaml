version: 1
model:
  model_name_or_path: llama-8b
parallel:
  fsdp_size: 8
  recompute: false
  tp_size: 2
  sequence_parallel: true
  cp_size: 1
  ep_size: 1
optimization:
  chunk_loss_size: 512
