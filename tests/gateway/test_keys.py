import json

import pytest
from typer.testing import CliRunner

from modelyard.core.errors import ConflictError, InputError, NotFoundError
from modelyard.core.redaction import redact
from modelyard.registry.keys import Keys, Role
from orchestration.cli.installation import commands


def keys_command(*arguments):
    return CliRunner().invoke(commands, ["keys", *arguments], catch_exceptions=False).stdout


def test_a_key_is_shown_once_and_stored_hashed(rig):
    secret = keys_command("create", "ops", "--role", "admin").strip()
    assert rig.serve().http.get("/api/v1/models", headers={"authorization": f"Bearer {secret}"}).is_success
    assert json.loads(keys_command("create", "app", "--json"))["role"] == "chat"
    keys_command("revoke", "ops")
    listed = json.loads(keys_command("list", "--json"))
    assert [(key["name"], key["revoked_at"] is None) for key in listed] == [("ops", False), ("app", True)]
    assert f"...{secret[-4:]}" in keys_command("list")
    on_disk = b"".join(file.read_bytes() for file in rig.yard.home.root.glob("registry.db*"))
    assert secret[-20:].encode() not in on_disk
    assert redact(secret) == "[redacted]"


def test_names(rig):
    keys = Keys(rig.yard.database)
    first = keys.create("ops", Role.CHAT)
    with pytest.raises(ConflictError, match="already"):
        keys.create("ops", Role.ADMIN)
    with pytest.raises(InputError, match="cannot name a key"):
        keys.create("two words", Role.CHAT)
    with pytest.raises(NotFoundError, match="Did you mean 'ops'"):
        keys.revoke("opz")
    keys.revoke("ops")
    assert keys.create("ops", Role.CHAT) != first
