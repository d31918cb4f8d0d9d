# The next version. It starts from an earlier submission, and must hold its own against the promoted one.
from: pebble-v2
evaluation: {against: promoted}
