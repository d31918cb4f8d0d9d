"""The program of an endpoint's pod: fetch the files, verify their checksums, and serve."""

import os
import sys

from modelyard.backends.kubernetes.payloads import (
    ENDPOINT_PAYLOAD_VARIABLE,
    ENDPOINT_PORT,
    EndpointPayload,
    Workspace,
)
from modelyard.core.errors import ModelyardError
from modelyard.core.redaction import describe
from modelyard.serving.__main__ import main as serve
from modelyard.store.opening import open_store


def main() -> int:
    workspace = Workspace(sys.argv[1])
    try:
        payload = EndpointPayload.from_bytes(
            os.environ[ENDPOINT_PAYLOAD_VARIABLE].encode(), ENDPOINT_PAYLOAD_VARIABLE
        )
        folders, bundle_file = payload.deployment.folders, workspace.path / "bundle.json"
        workspace.check_free_space(sum(manifest.size_bytes for manifest in folders.values()))
        store = open_store(payload.store, workspace.path / "store")
        for name, manifest in folders.items():
            print(f"Fetching {store.location(manifest)}", file=sys.stderr)
            (workspace.path / name).symlink_to(store.open(manifest))
        payload.deployment.bundle.write(bundle_file)
        return serve([str(bundle_file), "--host", "0.0.0.0", "--port", str(ENDPOINT_PORT)])
    except ModelyardError as error:
        print(describe(error), file=sys.stderr)
        return error.exit_code
    finally:
        workspace.remove()


if __name__ == "__main__":
    sys.exit(main())
