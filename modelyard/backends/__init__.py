"""The back ends that run workers and endpoints: on this machine, on an SSH node, or in a Kubernetes cluster."""
