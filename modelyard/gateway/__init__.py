"""The one stable address for clients: it routes to endpoints, stages battles and takes votes."""
