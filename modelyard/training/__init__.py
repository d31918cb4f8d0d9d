"""Fine-tuning with TRL: LoRA adapters by SFT, DPO and KTO, and pairwise reward models."""
