"""From the body of a request to submissions. A worker process imports this, so it leaves FastAPI out."""

from typing import Any

from pydantic import Field

from modelyard.control.intake import submit
from modelyard.control.views import status_views
from modelyard.core.documents import Document, parse_document
from modelyard.core.schema import parse
from modelyard.gateway.bodies import Body
from modelyard.installation.yard import Yard
from modelyard.registry.records import Until
from modelyard.serving.api_requests import json_object


class JobRequest(Body):
    spec: dict[str, Any] | str
    """A spec, or its YAML. It may name uploads, Hub ids and s3:// addresses, but no file on the server."""
    overrides: dict[str, Any] = Field(default_factory=dict)
    """Changes to the spec by dotted path, as with `submit --set`."""
    until: Until = "endpoint"
    """The last stage to run. `adapter` stops after training."""
    origin: str = Field(default="spec", max_length=4096)
    """What error messages call the spec, such as the name of its file."""
    lines: list[tuple[tuple[str | int, ...], int]] = Field(default_factory=list)
    """For error messages, the line of each field in that file, as in `[[["training", "epochs"], 4]]`."""


def create_jobs(
    yard: Yard, body: bytes, is_json: bool, actor: str, request_key: str | None
) -> dict[str, Any]:
    document = Document(json_object(body), "request") if is_json else parse_document(body, "request")
    job = JobRequest(spec={})
    if "spec" in document.data:
        job = parse(JobRequest, document.data, document.origin, document.lines)
        if isinstance(job.spec, str):
            document = parse_document(job.spec, job.origin)
        else:
            document = Document(job.spec, job.origin, dict(job.lines))
    created = submit(yard, document, actor, overrides=job.overrides, until=job.until, request_key=request_key)
    return status_views(yard, created[:1])[0] | {"ids": [submission.id for submission in created]}
