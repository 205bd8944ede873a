model: {name: ./model}
dataset: {source: data.jsonl, max_seq_length: 64, validation_ratio: 0.05}
adapter: {type: none}
training: {device: cpu, batch_size: 2, gradient_accumulation_steps: 2, learning_rate: 0.001, save_steps: 2, eval_steps: 3,
           keep_checkpoints: 1}
healing: {certify_after: 1}
cluster: {sharding: full}
