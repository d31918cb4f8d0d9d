"""Profiles for a Kubernetes cluster."""

from typing import Literal

from modelyard.profiles import ComputeProfile, ServingProfile


class KubernetesComputeProfile(ComputeProfile):
    kind: Literal["kubernetes"]
    """Kubernetes Jobs."""


class KubernetesServingProfile(ServingProfile):
    kind: Literal["kubernetes", "kserve"]
    """A Deployment with a Service, or a KServe InferenceService."""
