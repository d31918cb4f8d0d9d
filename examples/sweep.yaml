# Trains two adapters, deploys the one that does better on the held-out rows, and compares it with the base model.
name: pebble
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: chats.jsonl
generation: {max_output_tokens: 64}
sweep:
  training.learning_rate: [1.0e-5, 1.0e-3]
  deploy_best: true
evaluation: {prompts: questions.jsonl, max_output_tokens: 32, hold_traffic: true}
