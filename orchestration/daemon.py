"""`python -P -m orchestration.daemon run`: Dagster's daemon, wherever its script was installed."""

from importlib.metadata import entry_points

if __name__ == "__main__":
    entry_points(group="console_scripts")["dagster-daemon"].load()()
