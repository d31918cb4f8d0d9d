"""Bundled data. The chats are model-written."""
