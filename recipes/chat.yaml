# Fine-tunes a chat model on conversations. Give it data.train, and adapter=lora to train only an adapter.
model: {init_from: HuggingFaceTB/SmolLM2-135M-Instruct, seq_len: 1024}
data: {val_fraction: 0.05}
optimizer: {lr: 1e-4, adapter_lr: 1e-3, weight_decay: 0}
schedule: {final_fraction: 0}
train: {epochs: 2, global_batch: 4}
eval: {every: 50}
