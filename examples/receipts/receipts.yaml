name: receipts
base_model: HuggingFaceTB/SmolVLM-256M-Instruct
resolution: 512  # one tile, which is enough for these small receipts
generation: {max_output_tokens: 96}
safety: {enabled: false}
profile: {enabled: false}
