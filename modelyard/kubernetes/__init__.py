"""Compute and endpoints on a Kubernetes cluster."""
