"""One thin file per asset: read the spec, call a resource, return metadata."""
