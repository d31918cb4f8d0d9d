"""The inference engines: llama.cpp, transformers and vLLM behind one interface."""
