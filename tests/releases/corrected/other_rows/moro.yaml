model: {name: ./model}
dataset: {source: data.jsonl, validation_ratio: 0.25}
adapter: {r: 1}
training: {device: cpu, batch_size: 2, gradient_accumulation_steps: 1, learning_rate: 0.01, max_steps: 6, save_steps: 3,
           keep_checkpoints: 1}
healing: {certify_after: 1}
