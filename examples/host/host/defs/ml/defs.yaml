type: modelyard.ModelyardComponent

attributes:
  key_prefix: ml
  datasets:
    chats: chats_table
