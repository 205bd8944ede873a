model: {name: ./model}
dataset: {source: pairs.jsonl, max_seq_length: 64, validation_ratio: 0.05}
adapter: {r: 2}
training: {objective: dpo, device: cpu, batch_size: 2, gradient_accumulation_steps: 2, learning_rate: 0.01,
           save_steps: 2, eval_steps: 3, keep_checkpoints: 1}
healing: {certify_after: 1}
