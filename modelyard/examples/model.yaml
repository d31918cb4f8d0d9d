# A spec says all that there is to say about one model. Only `name` and `base_model` are required.
# Run it with: modelyard submit model.yaml

# Every submission is a new version: my-model-v1, my-model-v2, ...
name: my-model

# A Hub id[@revision], a folder or an s3:// address.
base_model: HuggingFaceTB/SmolLM2-135M-Instruct

# 60 model-written chats about a made-up lighthouse. Put your own here: JSON Lines, CSV, Parquet and more.
# Paths are relative to this file, and `modelyard dataset check FILE` says how one is read.
# Leave it out to serve the base model as it is.
dataset: chats.jsonl

training:
  # sft learns from conversations, dpo from chosen and rejected replies, kto from good and bad ones.
  method: sft
  # Left out, these follow the data and the model's size.
  #epochs: 3
  #lora_rank: 16
  #learning_rate: 2.0e-4
  # Take fewer steps, if need be, to end by then.
  #max_minutes: 30

# none, q8, q5, iq4, or auto for the smallest that still predicts what the unquantized model does.
quantization: q8

# Fine-tunes of one base model can share an engine, which saves most of their memory and disk.
#shared_base: true

# The endpoint's defaults, which a request may override.
generation:
  # Left out, 0 if the replies are labels, JSON or tool calls, and otherwise 0.7.
  #temperature: 0.7
  max_output_tokens: 64

# Models in one arena share its traffic and compete for votes. The losers are retired.
#arena: guides

# Train one version for each value, and deploy the one with the best held-out accuracy, or else loss.
#sweep:
#  training.lora_rank: [8, 32]
#  deploy_best: true
