"""The base class of the routes' JSON bodies, and the step from a job's body to submissions.

The worker processes import this module, so it does not import FastAPI.
"""

from typing import Any

from pydantic import ConfigDict, Field, model_validator

from modelyard.control.intake import submit
from modelyard.control.views import status_views
from modelyard.core.documents import Document, parse_document
from modelyard.core.schema import Section, parse
from modelyard.installation.yard import Yard
from modelyard.registry.records import Until
from modelyard.serving.api_requests import json_object


class Body(Section):
    # Any limit on strings also makes pydantic refuse lone surrogates, which JSON allows and UTF-8 does not.
    model_config = ConfigDict(defer_build=False, str_max_length=1 << 30)

    @model_validator(mode="before")
    @classmethod
    def _keep_first_unknown_field(cls, data: object) -> object:
        """Keep only the first unknown field. Reporting a hundred thousand would stall every chat for a second."""
        if not isinstance(data, dict) or len(data) <= len(known := cls.model_fields):
            return data
        first = next(name for name in data if name not in known)
        return {name: data[name] for name in (*known, first) if name in data}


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
    return {**status_views(yard, created[:1])[0], "ids": [submission.id for submission in created]}
