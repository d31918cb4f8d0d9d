"""Definitions, jobs, sensors, schedules and the command line."""
