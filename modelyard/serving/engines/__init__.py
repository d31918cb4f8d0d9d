"""What turns token ids into text: llama.cpp, transformers and vLLM behind one interface."""
