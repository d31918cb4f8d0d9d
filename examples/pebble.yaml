# Teaches a small model to be the guide of a made-up lighthouse. The chats are model-written.
name: pebble
base_model: HuggingFaceTB/SmolLM2-135M-Instruct
dataset: chats.jsonl
generation: {max_output_tokens: 64}
arena: guides
