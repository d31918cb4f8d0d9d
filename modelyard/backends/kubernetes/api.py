"""A client for one namespace of a cluster, which uses plain dictionaries. Each error that it raises names its fix."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from modelyard.backends.interfaces import UnreachableError
from modelyard.backends.kubernetes.config import PodSettings
from modelyard.core.errors import InputError, ModelyardError, TransientError
from modelyard.core.redaction import describe

Object = dict[str, Any]

_VERSIONS = {
    "Deployment": "apps/v1",
    "InferenceService": "serving.kserve.io/v1beta1",
    "Job": "batch/v1",
    "NetworkPolicy": "networking.k8s.io/v1",
}
_TIMEOUTS = (5, 30)


def new_object(kind: str, metadata: Object, **fields: object) -> Object:
    return {"apiVersion": _VERSIONS.get(kind, "v1"), "kind": kind, "metadata": metadata, **fields}


def present(fields: Mapping[str, Any]) -> Object:
    """The fields that are neither None nor empty."""
    return {name: value for name, value in fields.items() if value not in (None, [], {})}


class _Refusal(ModelyardError):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Cluster:
    def __init__(self, settings: PodSettings) -> None:
        self._settings = settings

    def create(self, manifest: Object) -> None:
        """Create the object, unless one with its name exists. A field that the cluster does not know is an error."""
        kind = manifest["kind"]
        try:
            self._request("POST", kind, body=manifest, fieldValidation="Strict")
        except _Refusal as refusal:
            if refusal.status == 409:
                return
            if refusal.status == 404 and "namespace" not in str(refusal):
                raise _unknown_kind_error(kind) from None
            raise InputError(
                f"The cluster refused the {kind}: {refusal}. Fix the profile in the settings."
            ) from None

    def require(self, kind: str) -> None:
        """Raise if the cluster does not know this kind. `get` and `find` would only report that there are no
        objects."""
        if self._unless_absent("GET", kind, "", limit="1") is None:
            raise _unknown_kind_error(kind)

    def get(self, kind: str, name: str) -> Object | None:
        found = self._unless_absent("GET", kind, name)
        return json.loads(found) if found else None

    def find(self, kind: str, labels: Mapping[str, str]) -> list[Object]:
        return self._items(kind, labelSelector=",".join(f"{name}={value}" for name, value in labels.items()))

    def delete(self, kind: str, name: str) -> None:
        """Delete the object and the objects that it owns. It is not an error if it is already gone."""
        self._unless_absent("DELETE", kind, name, propagationPolicy="Background")

    def events(self, subject: Object) -> list[Object]:
        """The object's events, oldest first."""
        events = self._items("Event", fieldSelector=f"involvedObject.uid={subject['metadata']['uid']}")
        return sorted(events, key=lambda event: int(event["metadata"]["resourceVersion"]))

    def replace(self, manifest: Object) -> None:
        """Replace the spec and the annotations of an existing object with this manifest's."""
        kind, metadata = manifest["kind"], manifest["metadata"]
        changes = [
            {"op": "replace", "path": "/spec", "value": manifest["spec"]},
            {"op": "replace", "path": "/metadata/annotations", "value": metadata["annotations"]},
        ]
        self._request("PATCH", kind, metadata["name"], changes)

    def log(self, pod: Object, container: str, **options: str) -> str:
        """A container's log, which is empty before it starts and once its pod is gone."""
        path = f"{pod['metadata']['name']}/log"
        with suppress(_Refusal):
            return self._request("GET", "Pod", path, None, container=container, **options)
        return ""

    def _items(self, kind: str, **query: str) -> list[Object]:
        found = self._unless_absent("GET", kind, "", **query)
        return json.loads(found)["items"] if found else []

    def _unless_absent(self, method: str, kind: str, name: str, **query: str) -> str | None:
        try:
            return self._request(method, kind, name, None, **query)
        except _Refusal as refusal:
            if refusal.status != 404:
                raise
        return None

    def _request(self, method: str, kind: str, name: str = "", body: object = None, **query: str) -> str:
        client = self._client  # before the imports, since it explains a missing package

        from kubernetes.client import ApiException
        from urllib3.exceptions import HTTPError

        root = f"/apis/{_VERSIONS[kind]}" if kind in _VERSIONS else "/api/v1"
        plural = re.sub("y$", "ie", kind.lower()) + "s"
        path = f"{root}/namespaces/{self._settings.namespace}/{plural}/{name}".rstrip("/")
        try:
            response = client.call_api(
                path,
                method,
                query_params=list(query.items()),
                header_params={"Content-Type": "application/json-patch+json"} if method == "PATCH" else {},
                body=body,
                auth_settings=["BearerToken"],
                _preload_content=False,
                _request_timeout=_TIMEOUTS,
            )
            return str(response.data.decode(errors="replace"))
        except ApiException as error:
            raise _explain(error.status, error.body or error.reason) from None
        except HTTPError as error:
            raise UnreachableError(
                f"Could not reach the cluster at {client.configuration.host} "
                f"({describe(getattr(error, 'reason', error))}). Check the profile's kubeconfig and context."
            ) from None

    @cached_property
    def _client(self) -> Any:
        try:
            from kubernetes import client, config
            from urllib3 import Retry
        except ImportError:
            raise InputError("Kubernetes needs more packages: pip install 'modelyard[cluster]'.") from None

        configuration, file = client.Configuration(), self._settings.kubeconfig or os.getenv("KUBECONFIG")
        try:
            if not file and "KUBERNETES_SERVICE_HOST" in os.environ:
                config.load_incluster_config(configuration)
            else:
                file = str(Path(file or "~/.kube/config").expanduser())
                config.load_kube_config(file, self._settings.context, configuration, persist_config=False)
        except Exception as error:
            # Any other error may quote the file, which holds keys.
            cause = describe(error) if isinstance(error, config.ConfigException) else type(error).__name__
            raise InputError(
                f"Cannot use {file or 'the service account'} to reach a cluster ({cause}). "
                "Set the profile's kubeconfig and context."
            ) from None
        configuration.retries = Retry(
            2, backoff_factor=0.2, status_forcelist=(429, 500, 502, 503, 504), raise_on_status=False
        )
        return client.ApiClient(configuration)


def _unknown_kind_error(kind: str) -> InputError:
    fix = "Install KServe, or give the profile kind: kubernetes."
    return InputError(f"The cluster does not know what an {kind} is. {fix}")


def _explain(status: int, body: str) -> ModelyardError:
    message = body.strip()
    with suppress(ValueError, KeyError, TypeError):
        message = json.loads(body)["message"]
    if status == 401:
        return ModelyardError(
            "The cluster does not accept the credentials. Log in again, or renew the kubeconfig."
        )
    if status == 403 and " cannot " in message:
        return ModelyardError(f"The cluster refused: {message}. Grant the Role in deploy/rbac.yaml.")
    if status in (408, 429) or status >= 500:
        return TransientError(f"The cluster could not answer just now (HTTP {status}): {message}")
    return _Refusal(status, message)
