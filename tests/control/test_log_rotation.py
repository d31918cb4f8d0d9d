from modelyard.control import reconcile
from modelyard.control.changes import apply_all
from modelyard.core.reporting import SILENT


def test_a_long_log_is_rotated_under_the_process_that_writes_it(yard, monkeypatch):
    monkeypatch.setattr(reconcile, "MAX_LOG_BYTES", 10)
    long, short = (yard.home.folder("services", name) / "service.log" for name in ("daemon", "ui"))
    short.write_text("short\n")
    with long.open("a", buffering=1) as writer:
        writer.write("more than ten bytes\n")
        assert not apply_all(reconcile.reconcile(yard), SILENT)
        writer.write("later\n")

    assert long.read_text() == "later\n"
    assert long.with_suffix(".previous.log").read_text() == "more than ten bytes\n"
    assert short.read_text() == "short\n"
