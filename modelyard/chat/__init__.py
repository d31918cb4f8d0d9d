"""The one place where messages become token ids, for training, checks and serving alike."""
