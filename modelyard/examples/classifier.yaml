# A classifier answers each text with one of its dataset's replies, and says how sure it is.
# Run it with: modelyard submit model.yaml

# Every submission is a new version: my-classifier-v1, my-classifier-v2, ...
name: my-classifier

# Any text encoder makes a classifier. This one is small and quick, and reads English.
# sentence-transformers/all-mpnet-base-v2 is more accurate, and eight times as slow.
# sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2 reads 50 languages.
base_model: sentence-transformers/all-MiniLM-L6-v2

# 60 model-written messages to a made-up outdoor shop, with five labels. Put your own here.
# Ten rows a label are enough to start, and `modelyard dataset check FILE` says how a file is read.
dataset: tickets.csv

# If your columns have other names, say which is which.
#columns: {text: message, label: topic}

# End the training by then, however many rows there are.
#training:
#  max_minutes: 5
